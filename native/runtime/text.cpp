#include "runtime/text.hpp"

#include <cstdio>
#include <limits>
#include <sstream>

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

// printf would take its decimal point from the program's locale, and to_chars needs a newer
// libstdc++ than the rest of the library.
Text& Text::operator<<(double part) {
  std::ostringstream stream;
  stream.imbue(std::locale::classic());
  stream.precision(std::numeric_limits<double>::digits10);
  stream << part;
  return *this << stream.str();
}

}  // namespace pyops
