#include "kernel.h"

#include <elf.h>

#include <cstring>
#include <fstream>
#include <span>

namespace interpreter {
namespace {

template <class Entry>
std::span<const Entry> table_at(const u8* image, u64 offset, size_t count) {
  return {reinterpret_cast<const Entry*>(image + offset), count};
}
const Elf64_Ehdr& header_of(const u8* image) { return table_at<Elf64_Ehdr>(image, 0, 1)[0]; }

}  // namespace

Kernel::Kernel(const Dispatch& dispatch) {
  const u8* image = static_cast<const u8*>(dispatch.image);
  load_segments(image);
  find_descriptor(image, dispatch.symbol + std::string(".kd"));
  read_listing(std::string(getenv("DOUBLE_LISTINGS")) + "/" + dispatch.target + "/" +
               dispatch.symbol);
}

void Kernel::load_segments(const u8* image) {
  const Elf64_Ehdr& header = header_of(image);
  for (const auto& segment : table_at<Elf64_Phdr>(image, header.e_phoff, header.e_phnum)) {
    if (segment.p_type != PT_LOAD) continue;
    loaded_.resize(std::max(loaded_.size(), segment.p_vaddr + segment.p_memsz));
    memcpy(&loaded_[segment.p_vaddr], image + segment.p_offset, segment.p_filesz);
  }
}

void Kernel::find_descriptor(const u8* image, const std::string& symbol) {
  const Elf64_Ehdr& header = header_of(image);
  const auto sections = table_at<Elf64_Shdr>(image, header.e_shoff, header.e_shnum);
  for (const auto& section : sections) {
    if (section.sh_type != SHT_DYNSYM) continue;
    const char* names = reinterpret_cast<const char*>(image + sections[section.sh_link].sh_offset);
    const size_t count = section.sh_size / sizeof(Elf64_Sym);
    for (const auto& entry : table_at<Elf64_Sym>(image, section.sh_offset, count)) {
      if (names + entry.st_name == symbol)
        descriptor_ = reinterpret_cast<const Descriptor*>(&loaded_[entry.st_value]);
    }
  }
  if (!descriptor_) throw Stop("the code object lacks " + symbol);
}

// A line looks like `s_mov_b32 s0, 0x100 // 000000001A04: BE8000FF 00000100`.
void Kernel::read_listing(const std::string& path) {
  std::ifstream listing(path);
  if (!listing) throw Stop("there is no listing " + path);
  for (std::string line; getline(listing, line);) {
    const size_t comment = line.find(" // ");
    char* rest = &line.at(comment + 4);
    const u64 offset = strtoul(rest, &rest, 16);
    Instruction& instruction = instructions_[offset];
    instruction.text = line.substr(0, comment);
    for (++rest; *rest; instruction.size += 4) {
      const u32 word = strtoul(rest, &rest, 16);
      if (memcmp(&word, &loaded_.at(offset + instruction.size), 4))
        throw Stop(path + " is the listing of other code");
    }
  }
}

Range Kernel::range() const {
  const u64 start = reinterpret_cast<u64>(loaded_.data());
  return {start, start + loaded_.size(), false};
}

Instruction& Kernel::at(u64 address) {
  const auto found = instructions_.find(address - reinterpret_cast<u64>(loaded_.data()));
  if (found == instructions_.end()) throw Stop("the wave has left the kernel's code");
  return found->second;
}

Action decode(const std::string& text) {
  const size_t second = text.find(" :: ");
  std::vector issued{Syntax(text.substr(0, second))};
  if (second != text.npos) issued.emplace_back(text.substr(second + 4));

  Syntax& first = issued[0];
  Action action = decode_control(first);
  if (!action && first.name.starts_with("v_")) {
    action = decode_vector(issued);
  } else if (!action) {
    const bool is_scalar = first.name.starts_with("s_") && !first.name.starts_with("s_load");
    action = is_scalar ? decode_scalar(first) : decode_access(first);
  }
  return first.modifiers.empty() && issued.back().modifiers.empty() ? action : Action{};
}

bool interpreter_knows(const char* line) { return decode(line) != nullptr; }

}  // namespace interpreter
