#include "launcher/preflight/memory_fit.h"

#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <sstream>

#include "core/base/resources.h"
#include "core/base/text.h"
#include "core/train/memory_savers.h"
#include "launcher/job_file/memory.h"
#include "launcher/preflight/planned_gpu.h"
#include "launcher/system/process.h"

namespace lockstep {
namespace {

// What the processes take beside a job's arrays and kernels. The launcher's part includes the code,
// which all share. `./dev bench-memory` shows whether they are right.
constexpr uint64_t kLauncherBytes = 42 << 20;
constexpr uint64_t kWorkerBytes = 10 << 20;

// Advice leaves some memory spare if it can, since other programs and a GPU's libraries need some.
constexpr double kAdvisedShare = 0.9;
constexpr size_t kMostRemedies = 3;
constexpr absl::Duration kPrepareTimeout = absl::Minutes(2);

// Counts the files that exist only in memory, such as unpacked gzip files.
uint64_t BytesHeldInMemory(const InputFiles& files) {
  uint64_t bytes = 0;
  for (const auto& [path, file] : files.descriptors()) {
    struct statfs system{};
    struct stat status{};
    if (fstatfs(file.get(), &system) == 0 && system.f_type == TMPFS_MAGIC &&
        fstat(file.get(), &status) == 0 && status.st_nlink == 0) {
      bytes += status.st_size;
    }
  }
  return bytes;
}

uint64_t PrivateBytesOfProcess() {
  uint64_t mapped = 0;
  uint64_t resident = 0;
  uint64_t shared = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident >> shared;
  return (resident - shared) * getpagesize();
}

// What only preparing a job's kernels can tell.
struct KernelMemory {
  uint64_t scratch = 0;
  uint64_t host = 0;  // For the driver, the libraries' plans and the code that they generate.
};

// A forked process prepares the kernels, so that no driver or thread pool starts in the launcher.
// The result is 0 if that fails, and the ranks then report why.
KernelMemory MeasureKernels(const DeviceDef& def, const JobPlan& plan, int threads) {
  const auto measure = [&] {
    const uint64_t before = PrivateBytesOfProcess();
    const TrainSpec& train = plan.job().train;
    const auto device = def.open({0, threads, train.precision, train.reproducible});
    if (!device.ok()) return std::string();
    const uint64_t scratch = EstimateMemory(plan, (*device)->info().kind, device->get()).scratch;
    const uint64_t growth = std::max(PrivateBytesOfProcess(), before) - before;
    return absl::StrCat(scratch, " ", growth >> 20 << 20);
  };
  KernelMemory memory;
  std::istringstream(AskForkedProcess(measure, kPrepareTimeout).value_or("")) >> memory.scratch >>
      memory.host;
  return memory;
}

// Returns the powers of two below the largest micro-batch, in falling order.
std::vector<int64_t> SmallerMicroBatches(const JobPlan& plan) {
  const int64_t largest =
      std::max(plan.micro_batch_size(), plan.split(Mode::kEvaluation).MicroBatchSize(plan.ranks()));
  std::vector<int64_t> sizes;
  for (int64_t size = SmallestMicroBatch(plan); size < largest; size *= 2) sizes.push_back(size);
  std::ranges::reverse(sizes);
  return sizes;
}

// Returns the first of `choices` that suits, by bisection, or else the last.
template <typename T>
T MildestOf(const std::vector<T>& choices, const auto& suits) {
  size_t first = 0;
  size_t best = choices.size() - 1;
  while (first < best) {
    const size_t middle = (first + best) / 2;
    if (suits(choices[middle])) {
      best = middle;
    } else {
      first = middle + 1;
    }
  }
  return choices[best];
}

}  // namespace

bool MemoryFitter::is_planned_gpu() const { return setup_.file.device == kPlannedGpu; }

MemoryEstimate MemoryFitter::Estimate(const JobPlan& plan, const MemoryRoom& room) const {
  const JobFile& file = setup_.file;
  MemoryEstimate memory = EstimateMemory(plan, file.device);
  memory.process = kWorkerBytes;
  memory.launcher = kLauncherBytes;
  memory.data = BytesHeldInMemory(setup_.files);
  // Preparing kernels takes time, and cannot change the verdict on a job far from the limit.
  const bool is_hopeless = !is_planned_gpu() && room.FindShortage(memory, /*share=*/4);
  if (is_hopeless ||
      (scratch_ == Scratch::kIfDecisive && !room.FindShortage(memory, /*share=*/0.5))) {
    return memory;
  }
  const bool follows_cores = !file.threads && !file.job.train.reproducible;
  const int threads = follows_cores && room.ranks != setup_.ranks
                          ? std::max(1, ShareOfCores() / room.ranks)
                          : setup_.threads;
  const KernelMemory kernels =
      MeasureKernels(**registry_.Find<DeviceDef>(file.device), plan, threads);
  memory.scratch = kernels.scratch;
  if (!is_planned_gpu()) memory.process += kernels.host;
  return memory;
}

absl::StatusOr<PlannedJob> MemoryFitter::Plan(const Job& job, int ranks) const {
  PlanOptions options = options_;
  if (ranks != setup_.ranks) options.max_ranks = options.ranks = ranks;
  PlannedJob planned;
  LS_TRY_ASSIGN(planned.plan, JobPlan::Create(registry_, job, options, setup_.files));
  planned.room = is_planned_gpu() ? RoomOnPlannedGpus(setup_.inventory, ranks)
                                  : MemoryRoom::OfThisMachine(setup_.inventory, ranks);
  planned.memory = Estimate(*planned.plan, planned.room);
  return planned;
}

absl::StatusOr<PlannedJob> MemoryFitter::Fit() const {
  Job job = setup_.file.job;
  LS_TRY_ASSIGN(PlannedJob plain, Plan(job, setup_.ranks));
  const std::optional<MemoryRoom::Shortage> shortage = plain.room.FindShortage(plain.memory);
  if (!shortage || options_.mode != Mode::kTraining) return plain;
  const TrainSpec& given = setup_.file.job.train;
  for (const TrainSpec& leaner : LeanerSpecs(given, options_.ranks)) {
    job.train = leaner;
    absl::StatusOr<PlannedJob> lean = Plan(job, setup_.ranks);
    if (!lean.ok() || lean->room.FindShortage(lean->memory)) continue;
    lean->note = absl::StrCat(
        "the job would need ", FormatBytes(shortage->needed), " where ",
        FormatBytes(shortage->available), " are available, so it ", DescribeSavings(given, leaner),
        leaner.recompute != given.recompute ? ", which takes longer and" : ", which",
        " changes no result");
    return lean;
  }
  return plain;  // A job that fits in no way is described as it was written.
}

bool MemoryFitter::Fits(const Remedy& remedy, double share) const {
  Job job = setup_.file.job;
  if (remedy.recomputes) job.train.recompute = true;
  if (remedy.shards) job.train.shard = true;
  if (remedy.takes_bf16) job.train.precision = Precision::kBf16;
  if (remedy.micro_batch_size) job.train.micro_batch_size = remedy.micro_batch_size;
  const absl::StatusOr<PlannedJob> planned = Plan(job, remedy.ranks.value_or(setup_.ranks));
  return planned.ok() && !planned->room.FindShortage(planned->memory, share);
}

// Ranks that share a memory need less of it if they are fewer. Ranks with a device each need less
// if they are more, as their shares shrink. The counts are in order of distance from the job's.
std::vector<int> MemoryFitter::OtherRankCounts(const MemoryRoom::Shortage& shortage) const {
  std::vector<int> counts;
  if (setup_.placement.is_cluster()) return counts;
  if (shortage.ranks > 1) {
    const int fewest = options_.mode == Mode::kTraining ? setup_.file.min_ranks : 1;
    for (int ranks = setup_.ranks - 1; ranks >= fewest; --ranks) counts.push_back(ranks);
  } else if (shortage.device) {
    const int64_t most =
        std::min(setup_.file.job.train.batch_size,
                 is_planned_gpu() ? kMaxLocalRanks : std::ssize(setup_.inventory.devices));
    for (int ranks = setup_.ranks; ranks < most;)
      counts.push_back(ranks = static_cast<int>(std::min<int64_t>(2 * ranks, most)));
  }
  return counts;
}

// Tries each set of settings at their extremes, unless a part of that set is enough, and then
// eases the numbers. The order of the sets puts those that change no result first, but
// for sharding.
std::vector<MemoryFitter::Remedy> MemoryFitter::FindRemedies(const PlannedJob& planned) const {
  const JobPlan& plan = *planned.plan;
  const TrainSpec& train = setup_.file.job.train;
  const std::vector<int> counts = OtherRankCounts(*planned.room.FindShortage(planned.memory));
  const std::vector<int64_t> sizes = SmallerMicroBatches(plan);
  const bool size_matters = !EffectOfMicroBatches(plan, 1).empty();
  const unsigned recompute_bit = size_matters ? 1 : 2;
  const unsigned ranks_bit = size_matters ? 2 : 4;
  const unsigned size_bit = size_matters ? 8 : 1;
  const unsigned bf16_bit = size_matters ? 4 : 8;
  const unsigned shard_bit = 16;
  const unsigned usable =
      (plan.mode() == Mode::kTraining && train.shard != true ? shard_bit : 0) |
      (plan.mode() == Mode::kTraining && train.recompute != true ? recompute_bit : 0) |
      (counts.empty() ? 0 : ranks_bit) | (sizes.empty() ? 0 : size_bit) |
      (train.precision == Precision::kBf16 ? 0 : bf16_bit);
  std::vector<unsigned> enough;
  std::vector<Remedy> remedies;
  for (unsigned set = 1; set <= usable && remedies.size() < kMostRemedies; ++set) {
    const auto is_part = [&](unsigned other) { return (other & ~set) == 0; };
    if ((set & ~usable) != 0 || std::ranges::any_of(enough, is_part)) continue;
    Remedy remedy = {.recomputes = (set & recompute_bit) != 0,
                     .shards = (set & shard_bit) != 0,
                     .takes_bf16 = (set & bf16_bit) != 0};
    if ((set & ranks_bit) != 0) remedy.ranks = counts.back();
    if ((set & size_bit) != 0) remedy.micro_batch_size = sizes.back();
    if (!Fits(remedy, /*share=*/1)) continue;
    const auto ease = [&](auto& setting, const auto& choices) {
      if (!setting) return;
      setting = MildestOf(choices, [&](auto choice) {
        setting = choice;
        return Fits(remedy, kAdvisedShare);
      });
    };
    ease(remedy.ranks, counts);
    ease(remedy.micro_batch_size, sizes);
    enough.push_back(set);
    remedies.push_back(remedy);
  }
  return remedies;
}

std::string MemoryFitter::Describe(const Remedy& remedy, const JobPlan& plan) const {
  Strings settings;
  Strings effects;
  if (remedy.recomputes) settings.emplace_back("train.recompute: true");
  if (remedy.shards) settings.emplace_back("train.shard: true");
  if (remedy.takes_bf16) {
    settings.emplace_back("train.precision: bf16");
    effects.emplace_back("bf16 rounds more");
  }
  if (const std::optional<int64_t>& size = remedy.micro_batch_size) {
    settings.push_back(absl::StrCat("train.micro_batch_size: ", *size));
    if (std::string effect = EffectOfMicroBatches(plan, *size); !effect.empty())
      effects.push_back(std::move(effect));
  }
  Strings actions;
  if (remedy.ranks) actions.push_back(absl::StrCat("use -n ", *remedy.ranks));
  if (!settings.empty()) actions.push_back("set " + absl::StrJoin(settings, " and "));
  return absl::StrCat(absl::StrJoin(actions, " and "),
                      effects.empty() ? "" : ", which changes the result, as ",
                      absl::StrJoin(effects, " and "));
}

absl::Status MemoryFitter::Judge(const PlannedJob& planned) const {
  const std::optional<MemoryRoom::Shortage> shortage = planned.room.FindShortage(planned.memory);
  if (!shortage) return absl::OkStatus();
  std::string place = absl::StrCat(", but the machine has ", FormatBytes(shortage->available));
  if (shortage->device) {
    const uint64_t bytes = setup_.inventory.memory_bytes[*shortage->device];
    place = absl::StrCat(" on ", setup_.inventory.devices[*shortage->device], ", which has ",
                         FormatBytes(bytes), ", less ", FormatBytes(bytes - shortage->available),
                         " for its driver");
  }
  Strings advice;
  for (const Remedy& remedy : FindRemedies(planned))
    advice.push_back(Describe(remedy, *planned.plan));
  if (advice.empty()) {
    advice = {
        "no micro-batch size, recomputation, sharding or precision makes it fit, so use a smaller "
        "model, or in a new run train fewer tensors with model.lora or model.freeze"};
  }
  return At(setup_.file.job.train.origin,
            Invalid("the job needs ", FormatBytes(shortage->needed), " for ",
                    Plural(shortage->ranks, "rank"), place, "; ", absl::StrJoin(advice, "; or ")));
}

}  // namespace lockstep
