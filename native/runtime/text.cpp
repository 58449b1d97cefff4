#include "runtime/text.hpp"

#include <charconv>
#include <cstdio>

namespace pyops {

Text& Text::operator<<(const char* part) noexcept {
  while (part && *part && length_ < kCapacity - 1) characters_[length_++] = *part++;
  characters_[length_] = '\0';
  return *this;
}

Text& Text::operator<<(long long part) noexcept {
  const unsigned long long bits = part;
  return part < 0 ? *this << "-" << -bits : *this << bits;
}

Text& Text::operator<<(unsigned long long part) noexcept {
  char digits[24];
  std::snprintf(digits, sizeof digits, "%llu", part);
  return *this << digits;
}

// Every digit that tells the value from its neighbours, whatever the program's locale.
Text& Text::operator<<(double part) {
  char digits[32] = {};
  std::to_chars(digits, digits + sizeof digits - 1, part);
  return *this << digits;
}

}  // namespace pyops
