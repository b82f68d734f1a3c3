#include "core/files/first_hashes.h"

#include <sys/stat.h>

#include <algorithm>

#include "absl/time/clock.h"
#include "core/base/hash.h"

namespace lockstep {
namespace {

// A file has settled once it has been left alone, or been missing, for this long.
constexpr absl::Duration kSettlingTime = absl::Seconds(2);
// The other ranks wait meanwhile, and so does a stop.
constexpr absl::Duration kLongestRewrite = absl::Seconds(20);
constexpr absl::Duration kRetryPeriod = absl::Milliseconds(10);

}  // namespace

absl::Status InputHealth::Fail(const absl::Status& error) {
  std::call_once(once_, [&] {
    error_ = error;
    has_failed_ = true;
  });
  return error_;
}

std::atomic_ref<uint64_t> FirstHashes::HashOf(size_t piece) const {
  CHECK(piece < table_->bytes().size() / sizeof(uint64_t));
  return std::atomic_ref(reinterpret_cast<uint64_t*>(table_->data())[piece]);
}

bool FirstHashes::Accepts(size_t piece, std::string_view bytes) const {
  const std::atomic_ref<uint64_t> recorded = HashOf(piece);
  uint64_t first = recorded.load(std::memory_order_relaxed);
  const uint64_t hash = std::max<uint64_t>(HashBytes(bytes), 1);
  return (first == 0 && recorded.compare_exchange_strong(first, hash)) || first == hash;
}

// The file's time decides only how long to wait, so a wrong one cannot let other bytes through.
absl::Status FirstHashes::Retry(const std::string& path, absl::FunctionRef<bool()> read) const {
  const absl::Time start = absl::Now();
  for (;; absl::SleepFor(kRetryPeriod)) {
    LS_TRY(status());
    struct stat info{};
    const bool exists = stat(path.c_str(), &info) == 0;
    const absl::Time written = exists ? absl::TimeFromTimespec(info.st_mtim) : start;
    const absl::Time now = absl::Now();
    if (read()) return absl::OkStatus();
    if (absl::AbsDuration(now - written) < kSettlingTime && now - start < kLongestRewrite) continue;
    const absl::StatusOr<Fd> file = OpenForReading(path);
    return health_->Fail(absl::DataLossError(
        exists && !file.ok() ? file.status().message()
                             : absl::StrCat(path, exists ? " has changed" : " has gone",
                                            " since the job first read it; restore it")));
  }
}

absl::StatusOr<std::string> FirstHashes::ReadWhole(size_t piece, const std::string& path,
                                                   size_t max_bytes) const {
  LS_TRY(status());
  absl::StatusOr<std::string> bytes;
  const auto read = [&] {
    bytes = ReadFile(path, max_bytes);
    return bytes.ok() ? Accepts(piece, *bytes) : HashOf(piece).load() == 0;
  };
  if (!read()) LS_TRY(Retry(path, read));
  return bytes;
}

}  // namespace lockstep
