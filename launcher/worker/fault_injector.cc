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

FaultInjector::FaultInjector(const std::vector<Drill>& drills, const std::string& direct_path)
    : Drills(drills, direct_path, [](const Drill& drill) { Log("drill fired: ", drill.text); }) {}

void FaultInjector::TapProducts(Registry& registry, const std::string& device_kind) {
  if (!Includes(Drill::Kind::kWrongCompute)) return;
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
  const auto flip = spec.dtype == DType::kBF16 ? FlipInAll<uint16_t> : FlipInAll<uint32_t>;
  return Fire(Drill::Kind::kWrongCompute,
              [&](const Drill& drill) { return flip(stream, values, spec.elements(), drill.bit); });
}

absl::Status FaultInjector::BeforeStep(int64_t step, Stream& stream,
                                       std::span<const Buffer> state) {
  BeginStep(step);
  if (state.empty()) return absl::OkStatus();
  return Fire(Drill::Kind::kFlipWeight, [&](const Drill& drill) {
    return ChangeWord(stream, state, drill.at.value_or(0),
                      [&](uint32_t word) { return word ^ 1U << drill.bit; });
  });
}

absl::Status FaultInjector::OnGradient(Stream& stream, Region& gradient) {
  return Fire(Drill::Kind::kNanGradient, [&](const Drill&) -> absl::Status {
    LS_TRY(gradient.AwaitIdle());
    return ChangeWord(stream, std::span(&gradient.buffer(), 1), 0, [](uint32_t) {
      return std::bit_cast<uint32_t>(std::numeric_limits<float>::quiet_NaN());
    });
  });
}

}  // namespace lockstep
