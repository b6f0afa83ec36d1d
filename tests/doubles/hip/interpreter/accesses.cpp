// The instructions that access global memory and the LDS.
#include <atomic>
#include <cstring>

#include "wave.h"

namespace interpreter {
namespace {

// The registers that one access fills or empties.
struct Data {
  // A lane's bytes.
  using Buffer = std::array<u32, 4>;

  Buffer get(Wave& wave, int lane) const {
    Buffer buffer{};
    for (u32 k = 0; 4 * k < size; ++k) buffer[k] = wave.row(first + k)[lane] >> shift;
    return buffer;
  }
  void set(Wave& wave, int lane, Buffer buffer) const {
    if (is_half) buffer[0] = buffer[0] << shift | (wave.row(first)[lane] & 0xffff0000 >> shift);
    for (u32 k = 0; 4 * k < size; ++k) wave.row(first + k)[lane] = buffer[k];
  }

  int first = 0;
  u32 size = 0;
  // Whether the access is to one half of a register, and that half's first bit.
  bool is_half = false;
  int shift = 0;
};

// Takes the description of the data off the name. The size is 0 if there is none.
Data take_data(Syntax& syntax) {
  Data data;
  data.shift = syntax.rename("_d16_hi") ? 16 : 0;
  data.is_half = data.shift || syntax.rename("_d16");
  for (const u32 bits : {8, 16, 32, 64, 96, 128, 256, 512}) {
    for (const std::string kind : {"_b", "_u"}) {
      if (syntax.rename(kind + std::to_string(bits))) data.size = bits / 8;
    }
  }
  return data;
}

// A pair of vector registers, or else a scalar base and a vector offset.
struct Address {
  Address(Syntax& syntax, size_t position)
      : vector(syntax.operands[position]),
        base(syntax.operands.back()),
        offset(syntax.take_number("offset")) {}

  template <class Visit>
  void each(Wave& wave, u32 size, Visit visit) const {
    const bool has_base = base.kind == Operand::Scalar;
    const u64 start = offset + (has_base ? wave.read(base, {64}) : 0);
    Lanes lanes;
    wave.read(vector, {has_base ? 32 : 64}, lanes);
    each_lane(wave.exec(), [&](int lane) {
      const u64 address = start + lanes[lane];
      visit(lane, address, wave.card.range_of(address, size).is_shared);
    });
  }

  Operand vector, base;
  i64 offset;
};

Action decode_atomic(Syntax& syntax, bool adds) {
  const bool returns = syntax.operands.size() == 4;
  const Data result{syntax.operands[0].index, adds ? 4u : 8u};
  const Data given{syntax.operands[returns + 1].index, adds ? 4u : 16u};
  return [=, address = Address(syntax, returns)](Wave& wave) {
    address.each(wave, result.size, [&](int lane, u64 at, bool) {
      auto [value, found] = std::bit_cast<std::array<u64, 2>>(given.get(wave, lane));
      wave.port.settle(at);
      if (adds) {
        found = std::atomic_ref(*reinterpret_cast<u32*>(at)).fetch_add(value);
      } else {
        std::atomic_ref(*reinterpret_cast<u64*>(at)).compare_exchange_strong(found, value);
      }
      if (returns) result.set(wave, lane, {u32(found), u32(found >> 32)});
    });
  };
}

Action decode_global(Syntax& syntax, Data data) {
  const auto scope = syntax.take("scope");
  const bool glc = syntax.take("glc").has_value();
  const bool sc0 = syntax.take("sc0").has_value(), sc1 = syntax.take("sc1").has_value();
  const bool has_system_scope = (sc0 && sc1) || scope == "SCOPE_SYS";
  const bool passes_l1 = has_system_scope || glc || sc1 || scope == "SCOPE_DEV";
  syntax.take("dlc"), syntax.take("th");

  if (syntax.name == "global_load") {
    data.first = syntax.operands[0].index;
    return [=, address = Address(syntax, 1)](Wave& wave) {
      address.each(wave, data.size, [&](int lane, u64 at, bool is_shared) {
        Data::Buffer buffer{};
        wave.port.load(at, &buffer, data.size, is_shared && !passes_l1);
        data.set(wave, lane, buffer);
      });
    };
  }
  if (syntax.name == "global_store") {
    data.first = syntax.operands[1].index;
    return [=, address = Address(syntax, 0)](Wave& wave) {
      const bool stays_in_l2 = wave.card.has_system_stores && !has_system_scope;
      address.each(wave, data.size, [&](int lane, u64 at, bool is_shared) {
        wave.port.store(at, data.get(wave, lane).data(), data.size, is_shared, stays_in_l2);
      });
    };
  }
  if (syntax.name == "global_atomic_add" && data.size <= 4) return decode_atomic(syntax, true);
  if (syntax.name == "global_atomic_cmpswap" && data.size == 8) return decode_atomic(syntax, false);
  return {};
}

Action decode_scalar_load(Syntax& syntax, u32 size) {
  const auto& all = syntax.operands;
  const i64 offset = syntax.take_number("offset");
  return [=, to = all[0].index, base = all[1], more = all[2]](Wave& wave) {
    const u64 at = wave.read(base, {64}) + wave.read(more, {32}) + offset;
    wave.scalars[to] = 0;
    wave.port.load(at, &wave.scalars[to], size, wave.card.range_of(at, size).is_shared);
  };
}

// Each lane takes the value of the lane that it names, or 0 if that lane is not active.
Action decode_permute(Syntax& syntax) {
  return [all = syntax.operands, offset = syntax.take_number("offset")](Wave& wave) {
    const u64 active = wave.exec();
    Lanes results;
    each_lane(active, [&](int lane) {
      const u32 from = (wave.row(all[1].index)[lane] + offset) / 4 % wave.lanes;
      results[lane] = active >> from & 1 ? wave.row(all[2].index)[from] : 0;
    });
    wave.write(all[0], {32}, results, active);
  };
}

Action decode_lds(Syntax& syntax, Data data) {
  const u32 stride = data.size * (syntax.rename("st64") ? 64 : 1);
  const bool is_pair = syntax.rename("2"), stores = syntax.name == "ds_store";
  if (!stores && syntax.name != "ds_load") return {};
  std::vector<std::pair<Data, u32>> parts;
  for (int k = 0; k <= is_pair; ++k) {
    data.first =
        stores ? syntax.operands[1 + k].index : syntax.operands[0].index + k * data.size / 4;
    parts.emplace_back(data, is_pair ? stride * syntax.take_number("offset" + std::to_string(k))
                                     : syntax.take_number("offset"));
  }
  return [=, address = syntax.operands[!stores].index](Wave& wave) {
    each_lane(wave.exec(), [&](int lane) {
      const u32 start = wave.row(address)[lane];
      for (const auto& [part, offset] : parts) {
        const size_t at = start + offset;
        if (at + part.size > wave.block.lds.size()) throw Stop("the access lies outside the LDS");
        Data::Buffer buffer = stores ? part.get(wave, lane) : Data::Buffer{};
        if (stores) {
          memcpy(&wave.block.lds[at], &buffer, part.size);
        } else {
          memcpy(&buffer, &wave.block.lds[at], part.size);
          part.set(wave, lane, buffer);
        }
      }
    });
  };
}

}  // namespace

Action decode_access(Syntax& syntax) {
  const Data data = take_data(syntax);
  if (syntax.name == "ds_bpermute") return decode_permute(syntax);
  if (!data.size && syntax.name != "global_atomic_add") return {};
  if (syntax.name == "s_load") return decode_scalar_load(syntax, data.size);
  return syntax.name.starts_with("ds_") ? decode_lds(syntax, data) : decode_global(syntax, data);
}

}  // namespace interpreter
