#include "syntax.h"

#include <algorithm>
#include <sstream>

namespace interpreter {
namespace {

const std::pair<const char*, const char*> kSpellings[] = {
    {"_e32", ""},
    {"_e64", ""},
    {"_sdwa", ""},
    {"_dual_", "_"},
    {"_nc_", "_"},
    {"_num_", "_"},
    {"_iflag_", "_"},
    {"_addc_co_", "_addc_"},
    {"_add_co_ci_", "_addc_"},
    {"_subb_co_", "_subb_"},
    {"_sub_co_ci_", "_subb_"},
    {"_subbrev_co_", "_subbrev_"},
    {"_subrev_co_ci_", "_subbrev_"},
    {"_mad_co_", "_mad_"},
    {"_and_not1_", "_andn2_"},
    {"_or_not1_", "_orn2_"},
    {"_fmaak_", "_fma_"},
    {"_fmamk_", "_fma_"},
    {"_madmk_", "_mad_"},
    {"ds_read", "ds_load"},
    {"ds_write", "ds_store"},
    {"_2addr", "2"},
    {"_stride64", "st64"},
    {"flat_", "global_"},
    {"_dwordx16", "_b512"},
    {"_dwordx8", "_b256"},
    {"_dwordx4", "_b128"},
    {"_dwordx3", "_b96"},
    {"_dwordx2", "_b64"},
    {"_dword", "_b32"},
    {"_ushort", "_u16"},
    {"_short", "_b16"},
    {"load_ubyte", "load_u8"},
    {"store_byte", "store_b8"},
    {"_cmpswap_x2", "_cmpswap_b64"},
};

const std::map<std::string, int> kNamedRegisters = {
    {"vcc", kVcc},
    {"vcc_lo", kVcc},
    {"vcc_hi", kVcc + 1},
    {"exec", kExec},
    {"exec_lo", kExec},
    {"exec_hi", kExec + 1},
    {"null", kNull},
    {"ttmp9", kTrapTemporaries + 9},
    {"flat_scratch_lo", kFlatScratchBase},
    {"flat_scratch_hi", kFlatScratchBase + 1},
};

bool unwrap(std::string& word, const std::string& before, const std::string& after) {
  if (!word.starts_with(before) || !word.ends_with(after)) return false;
  word = word.substr(before.size(), word.size() - before.size() - after.size());
  return true;
}

std::optional<Operand> operand_in(std::string word) {
  Operand operand;
  if (word == "off") return operand;
  operand.is_negated = (!isdigit(word[1]) && unwrap(word, "-", "")) || unwrap(word, "neg(", ")");
  operand.is_absolute = unwrap(word, "|", "|");
  operand.extends_sign = unwrap(word, "sext(", ")");
  unwrap(word, "lit(", ")");

  if (const auto named = kNamedRegisters.find(word); named != kNamedRegisters.end()) {
    operand.kind = Operand::Scalar;
    operand.index = named->second;
  } else if ((word[0] == 's' || word[0] == 'v') && (isdigit(word[1]) || word[1] == '[')) {
    operand.kind = word[0] == 's' ? Operand::Scalar : Operand::Vector;
    operand.index = std::stoi(word.substr(word[1] == '[' ? 2 : 1));
    if (word[1] == '[')
      operand.count = std::stoi(word.substr(word.find(':') + 1)) - operand.index + 1;
    if (word.ends_with(".l") || word.ends_with(".h")) operand.width = 16;
    if (word.ends_with(".h")) operand.shift = 16;
  } else if (!isdigit(word[word[0] == '-'])) {
    return std::nullopt;
  } else if (word.find('.') != word.npos) {
    operand.kind = Operand::Real;
    operand.real = std::stod(word);
  } else {
    operand.kind = word.starts_with("0x") ? Operand::Literal : Operand::Integer;
    operand.integer = std::stoull(word, nullptr, 0);
  }
  return operand;
}

}  // namespace

Syntax::Syntax(const std::string& text) {
  std::istringstream words(text);
  words >> name;
  for (const auto& [from, to] : kSpellings) rename(from, to);
  for (std::string word; words >> word;) {
    unwrap(word, "", ",");
    if (const auto operand = operand_in(word)) {
      operands.push_back(*operand);
      continue;
    }
    // Modifiers look like `glc`, `offset:8` or `vmcnt(0)`.
    const size_t end = std::min(word.find_first_of(":("), word.size());
    std::string value = word.substr(end);
    if (!unwrap(value, ":", "")) unwrap(value, "(", ")");
    modifiers[word.substr(0, end)] = value;
  }
}

std::optional<std::string> Syntax::take(const std::string& modifier) {
  const auto found = modifiers.extract(modifier);
  return found ? std::optional(found.mapped()) : std::nullopt;
}

i64 Syntax::take_number(const std::string& modifier) {
  return std::stoll(take(modifier).value_or("0"), nullptr, 0);
}

u32 Syntax::take_bits(const std::string& modifier, u32 otherwise) {
  const auto list = take(modifier);
  if (!list) return otherwise;
  u32 bits = 0;
  for (size_t k = 0; 2 * k + 1 < list->size(); ++k) bits |= ((*list)[2 * k + 1] == '1') << k;
  return bits;
}

bool Syntax::rename(const std::string& from, const std::string& to) {
  const size_t at = name.find(from);
  if (at != name.npos) name.replace(at, from.size(), to);
  return at != name.npos;
}

}  // namespace interpreter
