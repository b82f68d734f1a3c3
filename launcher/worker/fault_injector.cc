#include "launcher/worker/fault_injector.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "core/graph/kernel.h"
#include "launcher/system/log.h"

namespace lockstep {
namespace {

// Applies `change` to each of `count` words of device memory, once the stream's work is done.
template <typename Word, typename Change>
absl::Status ChangeWords(Stream& stream, Word* address, size_t count, Change change) {
  std::vector<Word> words(count);
  const size_t bytes = std::span(words).size_bytes();
  LS_TRY(stream.Copy(words.data(), address, bytes));
  LS_TRY(stream.Synchronize());
  std::ranges::transform(words, words.begin(), change);
  LS_TRY(stream.Copy(address, words.data(), bytes));
  return stream.Synchronize();
}

template <typename Change>
absl::Status ChangeWord(Stream& stream, std::span<const Buffer> parts, size_t at, Change change) {
  size_t bytes = 0;
  for (const Buffer& part : parts) bytes += part.size();
  if (bytes == 0) return absl::OkStatus();
  size_t offset = at % (bytes / sizeof(uint32_t)) * sizeof(uint32_t);
  for (; offset >= parts.front().size(); parts = parts.subspan(1)) offset -= parts.front().size();
  return ChangeWords(stream, reinterpret_cast<uint32_t*>(parts.front().data() + offset), 1, change);
}

// Flips one bit of each number but 0. Bits are counted as in float32, of which a narrower type has
// the upper ones. It flips its lowest for a bit that it lacks.
template <typename Word>
absl::Status FlipInAll(Stream& stream, void* numbers, size_t count, int bit) {
  const Word mask = 1U << std::max(0, bit - 32 + std::numeric_limits<Word>::digits);
  return ChangeWords(stream, static_cast<Word*>(numbers), count,
                     [mask](Word word) -> Word { return word == 0 ? 0 : word ^ mask; });
}

// Runs a kernel, and then shows its first output to a tap.
class TappedKernel : public Kernel {
 public:
  using Tap = std::function<absl::Status(Stream&, void* output)>;

  TappedKernel(std::unique_ptr<Kernel> inner, Tap tap)
      : inner_(std::move(inner)), tap_(std::move(tap)) {}

  size_t scratch_bytes() const override { return inner_->scratch_bytes(); }
  absl::Status Run(const KernelArgs& args) override {
    LS_TRY(inner_->Run(args));
    return tap_(args.stream, args.outputs[0]);
  }

 private:
  std::unique_ptr<Kernel> inner_;
  Tap tap_;
};

}  // namespace

FaultInjector::FaultInjector(const std::vector<Drill>& drills, const std::string& direct_path) {
  for (const Drill& drill : drills) {
    Armed& armed = drills_.emplace_back(drill, LinkFault(drill.link_fault, drill.bit, drill.at));
    if (drill.path.empty()) armed.drill.path = direct_path;
    armed.is_on = drill.step == 0;
  }
}

LinkTap* FaultInjector::TapFor(const std::string& communicator, int rank) {
  communicator_ = communicator;
  rank_ = rank;
  first_rank_ = first_rank_.value_or(rank);
  bool is_concerned = false;
  for (Armed& armed : drills_) {
    // A passing fault is over by the time that the ranks connect again.
    if (armed.drill.lasts_steps && armed.steps_begun > 0) armed.is_on = false;
    is_concerned |= Breaks(armed, armed.drill.from);
  }
  return is_concerned ? this : nullptr;
}

void FaultInjector::TapProducts(Registry& registry, const std::string& device_kind) {
  const auto kind_of = [](const Armed& armed) { return armed.drill.kind; };
  if (std::ranges::count(drills_, Drill::Kind::kWrongCompute, kind_of) == 0) return;
  for (const std::string& name : registry.Names<KernelDef>()) {
    const auto op = registry.Find<OpDef>(name.substr(0, name.find_first_of("+/")));
    if (!name.ends_with(KernelName("", device_kind)) || !op.ok() || !(*op)->flops) continue;
    KernelDef def = **registry.Find<KernelDef>(name);
    def.prepare = [this, prepare = def.prepare](const KernelSetup& setup) -> KernelOrError {
      LS_TRY_ASSIGN(auto inner, prepare(setup));
      const TensorSpec& spec = setup.outputs[0];
      if (spec.dtype != DType::kF32 && spec.dtype != DType::kBF16) return inner;
      return std::make_unique<TappedKernel>(
          std::move(inner),
          [this, spec](Stream& stream, void* values) { return OnProduct(stream, values, spec); });
    };
    registry.Replace(name, std::move(def));
  }
}

absl::Status FaultInjector::OnProduct(Stream& stream, void* values, const TensorSpec& spec) {
  for (Armed& armed : drills_) {
    const Drill& drill = armed.drill;
    if (drill.kind != Drill::Kind::kWrongCompute || !armed.is_on || drill.rank != first_rank_)
      continue;
    Fire(armed);
    const auto flip = spec.dtype == DType::kBF16 ? FlipInAll<uint16_t> : FlipInAll<uint32_t>;
    LS_TRY(flip(stream, values, spec.elements(), drill.bit));
  }
  return absl::OkStatus();
}

absl::Status FaultInjector::BeforeStep(int64_t step, Stream& stream,
                                       std::span<const Buffer> state) {
  for (Armed& armed : drills_) {
    const Drill& drill = armed.drill;
    const bool is_once =
        drill.kind == Drill::Kind::kFlipWeight || drill.kind == Drill::Kind::kNanGradient;
    const bool is_due = is_once ? step == drill.step : step >= drill.step || armed.steps_begun > 0;
    if (is_due) ++armed.steps_begun;
    armed.is_on =
        is_due && armed.steps_begun <= drill.lasts_steps.value_or(is_once ? 1 : armed.steps_begun);
    if (!armed.is_on || drill.rank != rank_) continue;
    if (drill.kind == Drill::Kind::kSlow) {
      Fire(armed);
      absl::SleepFor(absl::Milliseconds(drill.milliseconds));
    } else if (drill.kind == Drill::Kind::kFlipWeight && !state.empty()) {
      Fire(armed);
      LS_TRY(ChangeWord(stream, state, drill.at.value_or(0),
                        [&](uint32_t word) { return word ^ 1U << drill.bit; }));
    }
  }
  return absl::OkStatus();
}

absl::Status FaultInjector::OnGradient(Stream& stream, Region& gradient) {
  for (Armed& armed : drills_) {
    if (armed.drill.kind != Drill::Kind::kNanGradient || !armed.is_on || armed.drill.rank != rank_)
      continue;
    Fire(armed);
    LS_TRY(gradient.AwaitIdle());
    LS_TRY(ChangeWord(stream, std::span(&gradient.buffer(), 1), 0, [](uint32_t) {
      return std::bit_cast<uint32_t>(std::numeric_limits<float>::quiet_NaN());
    }));
  }
  return absl::OkStatus();
}

bool FaultInjector::Breaks(const Armed& armed, int from) const {
  const Drill& drill = armed.drill;
  return drill.kind == Drill::Kind::kLink && drill.from == from && drill.rank == rank_ &&
         (drill.path == "all" || drill.path == communicator_);
}

bool FaultInjector::Taps(int from) const {
  return std::ranges::any_of(drills_, [&](const Armed& armed) { return Breaks(armed, from); });
}

void FaultInjector::Deliver(int from, const char* source, char* target, size_t bytes) {
  for (Armed& armed : drills_) {
    if (!Breaks(armed, from)) continue;
    if (armed.is_on && bytes > 0 &&
        (!armed.drill.only_transfer || ++armed.transfers == armed.drill.only_transfer)) {
      if (armed.fault.Deliver(source, target, bytes)) Fire(armed);
      return;
    }
    armed.fault.Remember(source, bytes);
  }
  std::copy_n(source, bytes, target);
}

void FaultInjector::Fire(Armed& armed) {
  if (!armed.has_fired.exchange(true)) Log("drill fired: ", armed.drill.text);
}

}  // namespace lockstep
