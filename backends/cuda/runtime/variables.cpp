#include "cuda/runtime/variables.hpp"

#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <vector>

#include "runtime/error.hpp"

namespace pyops::cuda {
namespace {

constexpr int kFewestSharedKB = 64;      // of any card that pyops runs on
constexpr int kLargestNumber = 1 << 20;  // whose bytes an int can count, if it is in KB

std::string_view read(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

// Whether a variable has the one value that it can have besides "auto".
bool is_set_to(const char* name, const char* other) {
  const std::string_view value = read(name);
  require(value.empty() || value == "auto" || value == other, name, " must be 'auto' or '", other,
          "', got '", value.data(), "'");
  return value == other;
}

// Positive numbers between commas, or none if the text is anything else.
std::vector<int> parse_numbers(std::string_view text) {
  std::vector<int> numbers;
  for (const char *at = text.data(), *const end = at + text.size();; ++at) {
    int number = 0;
    at = std::from_chars(at, end, number).ptr;
    if (number < 1 || number > kLargestNumber || (at != end && *at != ',')) return {};
    numbers.push_back(number);
    if (at == end) return numbers;
  }
}

std::optional<int> read_shared_bytes() {
  const std::string_view value = read("PYOPS_CUDA_SHARED_KB");
  if (value.empty()) return {};
  const std::vector<int> numbers = parse_numbers(value);
  require(numbers.size() == 1 && numbers[0] >= kFewestSharedKB,
          "PYOPS_CUDA_SHARED_KB must be a whole number from ", kFewestSharedKB, " to ",
          kLargestNumber, ", got '", value.data(), "'");
  return numbers[0] << 10;
}

std::optional<cudaDeviceProp> read_dry_run() {
  const std::string_view value = read("PYOPS_CUDA_DRY_RUN");
  if (value.empty()) return {};
  const std::vector<int> numbers = parse_numbers(value);
  require(numbers.size() == 5 && numbers[3] >= kFewestSharedKB,
          "PYOPS_CUDA_DRY_RUN must be a card's compute capability, multiprocessors, threads of a "
          "multiprocessor, KB of shared memory (",
          kFewestSharedKB, " or more) and KB of L2, as in '75,40,1024,64,4096', got '",
          value.data(), "'");
  cudaDeviceProp card{};
  std::snprintf(card.name, sizeof card.name, "a dry run, which computes nothing");
  card.major = numbers[0] / 10, card.minor = numbers[0] % 10;
  card.multiProcessorCount = numbers[1];
  card.maxThreadsPerMultiProcessor = numbers[2];
  card.sharedMemPerBlockOptin = numbers[3] << 10;
  card.l2CacheSize = numbers[4] << 10;
  card.maxThreadsPerBlock = 1024;
  return card;
}

}  // namespace

const Variables& variables() {
  static const Variables values{is_set_to("PYOPS_CUDA_PATH", "generic"),
                                !is_set_to("PYOPS_CUDA_POOL", "off"), read_shared_bytes(),
                                read_dry_run()};
  return values;
}

}  // namespace pyops::cuda
