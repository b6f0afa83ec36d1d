// No real platform. The build preprocesses each kernel file with this one, to learn its instances.
#pragma once

#define R4D_ENTRY(symbol, ...) R4D_LISTED_INSTANCE symbol
#undef R4D_NOT_FOR_AMD
#define R4D_NOT_FOR_AMD R4D_LISTED_NOT_FOR_AMD
