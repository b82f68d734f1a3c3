// Lockstep as a library: four ranks as threads mirror a variable and reduce, and then train a
// classifier on data in memory. docs/dev/plugins.md has the command that builds it.

#include <cmath>
#include <fstream>
#include <iostream>

#include "lockstep/training.h"
#include "lockstep/variable.h"

namespace {

constexpr int kRanks = 4;

void Print(std::string_view name, const std::vector<float>& values) {
  std::cout << name << ":";
  for (const float value : values) std::cout << " " << value;
  std::cout << "\n";
}

// Every rank runs this on its own thread.
absl::Status MirrorAndReduce(const lockstep::RankContext& context) {
  const int rank = context.communicator.rank();

  // Only rank 0 knows the values, and every rank gets a copy.
  const auto initial = rank == 0 ? std::vector<float>{1, 2, 3} : std::vector<float>(3);
  LS_TRY_ASSIGN(const auto x, lockstep::MirroredVariable::Create(context, initial));

  // Each rank works on its copy, and all get the sum of the results.
  LS_TRY_ASSIGN(std::vector<float> own, x->Read());
  for (float& value : own) value += static_cast<float>(rank);
  LS_TRY_ASSIGN(const std::vector<float> sum, lockstep::SumOverRanks(context, own));
  if (rank == 0) Print("sum of x + rank", sum);

  // The copies change together.
  LS_TRY(x->AddSum(std::vector<float>(3, 0.5)));
  LS_TRY_ASSIGN(const std::vector<float> changed, x->Read());
  if (rank == 0) Print("x after each rank adds 0.5", changed);
  return absl::OkStatus();
}

// Which points of a grid lie inside a circle?
absl::Status TrainClassifier(const lockstep::Registry& registry) {
  std::vector<float> points;
  std::vector<int32_t> inside;
  for (int row = -20; row < 20; ++row) {
    for (int column = -20; column < 20; ++column) {
      points.insert(points.end(), {static_cast<float>(row) / 10, static_cast<float>(column) / 10});
      inside.push_back(std::hypot(row, column) < 16 ? 1 : 0);
    }
  }
  const int64_t samples = std::ssize(inside);

  // The fields are the job file's keys.
  lockstep::Job job;
  job.seed = 1;
  job.data.train = {.format = "npy", .inputs = "points", .targets = "inside"};
  job.data.eval = {.split = 0.2};
  job.model.layers = {{.type = "linear", .attrs = {{"out_features", 32}}, .name = "hidden"},
                      {.type = "relu"},
                      {.type = "linear", .attrs = {{"out_features", 2}}, .name = "head"}};
  job.loss = {.type = "cross_entropy"};
  job.optimizer = {.type = "adamw", .attrs = {{"lr", 0.03}}};
  job.schedule.decay = lockstep::Schedule::Decay::kCosine;
  job.train = {.batch_size = 64, .steps = 200, .eval_every_steps = 50};

  const lockstep::TrainOptions options = {
      .ranks = {.count = kRanks},
      .arrays = {{"points", lockstep::ViewOf(points, {samples, 2})},
                 {"inside", lockstep::ViewOf(inside, {samples})}},
      .on_eval = [](const lockstep::EvalReport& eval) {
        std::cout << "step " << eval.step << ": accuracy " << *eval.accuracy << "\n";
      }};
  LS_TRY_ASSIGN(const lockstep::TrainedModel model,
                lockstep::TrainOnThreads(registry, job, options));

  std::ofstream file("circle.safetensors", std::ios::binary);
  if (!(file << model.weights << std::flush)) return lockstep::SystemError("circle.safetensors");
  return absl::OkStatus();
}

}  // namespace

int main() {
  const lockstep::Registry registry = lockstep::BuiltinRegistry();
  absl::Status status = lockstep::RunOnThreads(registry, {.count = kRanks}, MirrorAndReduce);
  if (status.ok()) status = TrainClassifier(registry);
  if (!status.ok()) std::cerr << "Error: " << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
