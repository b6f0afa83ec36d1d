#include "wave.h"

namespace interpreter {
namespace {

u64 ones(int bits) { return ~u64{0} >> (64 - bits); }

u64 constant(const Operand& operand, Type type) {
  if (operand.kind == Operand::Real) {
    if (type.bits == 64) return std::bit_cast<u64>(operand.real);
    if (type.bits == 16 && type.is_float) return std::bit_cast<u16>(_Float16(operand.real));
    return std::bit_cast<u32>(float(operand.real));
  }
  if (operand.kind == Operand::Integer || type.bits < 64 || operand.integer >> 32)
    return operand.integer;
  if (type.is_float) return u64(operand.integer) << 32;
  return type.is_signed ? i64(i32(operand.integer)) : operand.integer;
}

bool has_modifiers(const Operand& operand) {
  return operand.width || operand.is_absolute || operand.is_negated;
}

u64 modified(u64 value, const Operand& operand, Type type) {
  if (operand.width) value = value >> operand.shift & ones(operand.width);
  if (operand.extends_sign && operand.width && value >> (operand.width - 1))
    value |= ~ones(operand.width);
  const u64 sign = u64{1} << (type.bits - 1);
  if (operand.is_absolute) value &= ~sign;
  return operand.is_negated ? value ^ sign : value;
}

}  // namespace

const Range& Card::range_of(u64 address, u32 size) {
  const auto holds = [&](const Range& range) {
    return address >= range.start && address + size <= range.end;
  };
  for (const Range& range : ranges) {
    if (holds(range)) return range;
  }
  if (holds(ranges.emplace_back(dispatch.range_of(address)))) return ranges.back();
  throw Stop("the access lies outside every allocation");
}

Wave::Wave(Card& card, Block& block, int vector_registers)
    : card(card),
      block(block),
      lanes(card.lanes),
      port(block.l1, card.l2),
      vectors(vector_registers * lanes, 0xdeadbeef) {
  scalars.fill(0xdeadbeef);
  scalars[kScc] = 0;
}

u32* Wave::row(int index) {
  if (size_t(index * lanes) >= vectors.size()) throw Stop("the kernel has no such register");
  return &vectors[index * lanes];
}

u64 Wave::read(const Operand& operand, Type type) const {
  if (operand.kind == Operand::Vector) throw Stop("the operand must be a scalar");
  if (operand.kind != Operand::Scalar) return modified(constant(operand, type), operand, type);
  if (operand.index == kNull) return 0;
  const u64 high = type.bits == 64 ? scalars[operand.index + 1] : 0;
  return modified(high << 32 | scalars[operand.index], operand, type);
}

void Wave::write(const Operand& operand, Type type, u64 value) {
  if (operand.index == kNull) return;
  scalars[operand.index] = value;
  if (type.bits == 64) scalars[operand.index + 1] = value >> 32;
}

void Wave::read(const Operand& operand, Type type, Lanes& values) {
  const int count = lanes;
  if (type.bits == 1) {
    const u64 bits = read(operand, {lanes});
    for (int lane = 0; lane < count; ++lane) values[lane] = bits >> lane & 1;
  } else if (operand.kind == Operand::LaneNumber) {
    for (int lane = 0; lane < count; ++lane) values[lane] = lane;
  } else if (operand.kind != Operand::Vector) {
    std::fill_n(values.begin(), count, read(operand, type));
  } else {
    std::copy_n(row(operand.index), count, values.begin());
    if (const u32* high = type.bits == 64 ? row(operand.index + 1) : nullptr) {
      for (int lane = 0; lane < count; ++lane) values[lane] |= u64{high[lane]} << 32;
    }
    if (!has_modifiers(operand)) return;
    for (int lane = 0; lane < count; ++lane) values[lane] = modified(values[lane], operand, type);
  }
}

void Wave::write(const Operand& operand, Type type, const Lanes& values, u64 active) {
  if (type.bits == 1) {
    u64 bits = 0;
    each_lane(active, [&](int lane) { bits |= values[lane] << lane; });
    return write(operand, {lanes}, bits);
  }
  u32* low = row(operand.index);
  if (operand.width || type.bits == 16) {
    // A 16-bit result clears the rest of its register on gfx9, and leaves it on later cards.
    const bool keeps_rest = operand.width ? operand.keeps_rest : lanes == 32;
    const u32 part = ones(std::min(operand.width ?: 16, type.bits)) << operand.shift;
    const u32 kept = keeps_rest ? ~part : 0;
    return each_lane(active, [&](int lane) {
      low[lane] = (low[lane] & kept) | (values[lane] << operand.shift & part);
    });
  }
  if (active == ones(lanes)) {
    std::copy_n(values.begin(), lanes, low);
  } else {
    each_lane(active, [&](int lane) { low[lane] = values[lane]; });
  }
  if (u32* high = type.bits == 64 ? row(operand.index + 1) : nullptr)
    each_lane(active, [&](int lane) { high[lane] = values[lane] >> 32; });
}

}  // namespace interpreter
