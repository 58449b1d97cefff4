// Messages. Every file includes this, and nvcc parses it again for each target, so it does without
// the standard strings and streams.
#pragma once

#include <type_traits>

namespace pyops {

// Holds its characters in place, so that running out of memory can be reported too. What does not
// fit is dropped.
class Text {
 public:
  static constexpr int kCapacity = 768;

  Text() { characters_[0] = '\0'; }

  Text& operator<<(const char* part) noexcept;
  Text& operator<<(long long part) noexcept;
  Text& operator<<(unsigned long long part) noexcept;
  Text& operator<<(double part);

  template <class Integer>
    requires std::is_integral_v<Integer>
  Text& operator<<(Integer part) noexcept {
    static_assert(!std::is_same_v<Integer, char>, "write a character as a string");
    using Wide = std::conditional_t<std::is_signed_v<Integer>, long long, unsigned long long>;
    return *this << Wide{part};
  }

  template <class String>
  auto operator<<(const String& part) noexcept -> decltype(part.c_str(), *this) {
    return *this << part.c_str();
  }

  const char* c_str() const { return characters_; }

 private:
  int length_ = 0;
  char characters_[kCapacity];
};

template <class... Parts>
Text text(const Parts&... parts) {
  Text result;
  (result << ... << parts);
  return result;
}

}  // namespace pyops
