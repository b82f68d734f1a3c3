// How little the reduction check lets through, and that it passes whatever is right.

#include "core/reduce/sum_check.h"

#include <cfloat>
#include <cmath>
#include <numeric>

#include "core/base/fault.h"
#include "tests/support/graph_runner.h"
#include "tests/support/ranks.h"

namespace lockstep::test {
namespace {

constexpr int64_t kCheckedElements = kPieceElements + 77;

// One rank's side of a bucket that holds one tensor.
class Checked {
 public:
  explicit Checked(Rendezvous& group) : communicator_(Connect("host", group, *device_)) {
    const TensorSpec bucket = {DType::kF32, {kCheckedElements}};
    const BucketTensor tensor = {0, {0, kCheckedElements}, "w"};
    check_ = Must(SumCheck::Create(Builtins(), {*device_, *communicator_, group}, *stream_,
                                   {&bucket, 1}, {&tensor, 1}, {.depth = group.size() - 1}));
  }

  // `spoil` changes the sum in the same way on every rank.
  absl::StatusOr<SumVerdict> Reduce(const std::vector<float>& own,
                                    const std::function<void(float*)>& spoil = nullptr) {
    Must(Upload(*stream_, sums_, own.data()));
    Must(check_->NoteOwn(0, 0, sums_));
    Must(communicator_->AllReduce(sums_.data(), kCheckedElements, DType::kF32));
    if (spoil) spoil(sums_.buffer().as<float>());
    Must(check_->NoteResult(0, sums_));
    return check_->Judge(1);
  }

 private:
  std::unique_ptr<Device> device_ = OpenCpu();
  std::unique_ptr<Stream> stream_ = Must(device_->NewStream("test"));
  std::unique_ptr<Communicator> communicator_;
  Region sums_ = Must(Region::OnDevice(*device_, kCheckedElements * sizeof(float)));
  std::unique_ptr<SumCheck> check_;
};

std::vector<float> Gradient(uint64_t seed, double scale) {
  std::mt19937_64 random(seed);
  std::vector<float> values;
  for (const double x : Array::Normal({kCheckedElements}, random).values)
    values.push_back(static_cast<float>(x * scale));
  return values;
}

TEST(SumCheck, PassesRightSumsOfAnySizeAlsoWhenTheyCancel) {
  const uint64_t seed = SeededRandom()();
  RunRanks(4, [&](Rendezvous& group) {
    Checked checked(group);
    const int rank = group.rank();
    for (const double scale : {0.0, 1e-44, 1e-38, 1.0, 1e30}) {
      EXPECT_OK(checked.Reduce(Gradient(seed + rank, scale)).status());
      EXPECT_OK(checked.Reduce(Gradient(seed + rank, scale / std::pow(1e4, rank))).status());
      EXPECT_EQ(Must(checked.Reduce(Gradient(seed, rank % 2 == 0 ? scale : -scale))).squared_norm,
                0);
    }
    // Every addition rounds the same way, by as much as it can.
    EXPECT_OK(checked.Reduce(std::vector<float>(kCheckedElements, rank == 0 ? 1 : FLT_EPSILON / 2))
                  .status());
  });
}

TEST(SumCheck, TellsARanksOwnNaNAndAnOverflowFromALinks) {
  RunRanks(2, [](Rendezvous& group) {
    Checked checked(group);
    std::vector<float> values(kCheckedElements, 1);
    EXPECT_EQ(FaultKindOf(checked.Reduce(values, [](float* sum) { sum[5] = NAN; }).status()),
              fault::kBadReduction);
    values[5] = FLT_MAX;
    EXPECT_EQ(*Must(checked.Reduce(values)).overflowed, "w");
    values[5] = group.rank() == 1 ? NAN : 0;
    const SumVerdict verdict = Must(checked.Reduce(values));
    EXPECT_TRUE(verdict.is_incomplete);
    EXPECT_EQ(verdict.own_nonfinite != nullptr, group.rank() == 1);
  });
}

// The manual quotes what this prints.
TEST(SumCheck, LetsOnlySmallErrorsThrough) {
  const uint64_t seed = SeededRandom()();
  for (const int ranks : {2, 8}) {
    RunRanks(ranks, [&](Rendezvous& group) {
      Checked checked(group);
      const std::vector<float> own = Gradient(seed + group.rank(), 1);
      double passed = 0;
      for (double caught = 100; caught - passed > 1e-3 * caught;) {
        const double error = (passed + caught) / 2;
        (checked.Reduce(own, [&](float* sum) { sum[9] += static_cast<float>(error); }).ok()
             ? passed
             : caught) = error;
      }
      const double mean_size = std::sqrt(ranks * 2 / std::numbers::pi);
      EXPECT_LT(passed / mean_size, ranks == 2 ? 0.006 : 0.08);
      if (group.rank() == 0)
        std::cout << ranks << " ranks: up to " << passed / mean_size
                  << " of the mean element passes\n";
      EXPECT_FALSE(
          checked.Reduce(own, [](float* sum) { std::fill_n(sum + kCheckedElements - 4, 4, 0); })
              .ok());
      EXPECT_FALSE(
          checked.Reduce(own, [](float* sum) { std::rotate(sum, sum + 1, sum + 1000); }).ok());
    });
  }
}

}  // namespace
}  // namespace lockstep::test
