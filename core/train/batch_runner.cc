#include "core/train/batch_runner.h"

#include "core/base/fault.h"
#include "core/device/timing.h"
#include "core/train/metrics.h"

namespace lockstep {

BatchRunner::BatchRunner(const JobPlan& plan, Mode mode, const RankContext& rank, Stream& stream)
    : mode_(mode),
      registry_(plan.model().graph.registry()),
      device_(rank.device),
      rendezvous_(rank.rendezvous),
      timeline_(rank.timeline),
      data_label_(timeline_ != nullptr ? timeline_->Name({Timeline::Kind::kData, "data"}) : 0),
      stream_(stream),
      source_{*plan.data(mode), BatchLayoutOf(plan.model()), plan.sampler(mode),
              plan.split(mode).ShareOf(rank.communicator.rank(), rank.communicator.size())} {}

absl::StatusOr<std::unique_ptr<BatchRunner>> BatchRunner::Create(const JobPlan& plan, Mode mode,
                                                                 const RankContext& rank,
                                                                 Stream& stream,
                                                                 GatheredWeights* weights,
                                                                 bool overlaps, GradientTap tap) {
  std::unique_ptr<BatchRunner> runner(new BatchRunner(plan, mode, rank, stream));
  runner->tap_ = std::move(tap);
  const Share& share = runner->source_.share;
  LS_TRY(runner->PreparePrograms(plan));
  // The exchanges are the same for every size of micro-batch, and this rank may have none.
  std::vector<int64_t> exchanges;
  if (plan.split(mode).is_one_group()) {
    LS_TRY_ASSIGN(const Graph graph, plan.BuildGraph(1, mode, share.ranks));
    exchanges = ExchangeSizes(graph);
  }
  overlaps &= exchanges.empty();
  runner->overlaps_ = overlaps;
  runner->weights_ = weights;
  LS_TRY_ASSIGN(runner->exchanger_, Exchanger::Create(rank, stream, std::move(exchanges)));
  const bool trains = mode == Mode::kTraining;
  const TensorSpec& evaluated = plan.layout().evaluation_bucket();
  const BucketTensor all_evaluated = {0, {0, evaluated.elements()}, "the loss"};
  const auto buckets = trains ? plan.layout().buckets() : std::span(&evaluated, 1);
  const ReducerOptions options = {
      share,
      runner->source_.sampler.BatchSizes(),
      plan.SumSlots(mode),
      overlaps,
      plan.job().checks.reduction,
      trains && weights != nullptr ? weights->GradientSlices() : BucketSlices()};
  const auto tensors = trains ? plan.layout().tensors() : std::span(&all_evaluated, 1);
  LS_TRY_ASSIGN(runner->reducer_,
                Reducer::Create(runner->registry_, rank, stream, buckets, tensors, options));
  runner->ports_.resize(kFirstBucketPort + buckets.size());
  if (weights != nullptr) weights->AddPorts(runner->ports_);
  LS_TRY_ASSIGN(runner->totals_,
                Region::Pinned(rank.device, trains ? sizeof(LossTotals) : evaluated.bytes()));
  if (!trains) {
    const char* first = runner->totals_.data() + StateLayout::kTalliesOffset;
    runner->tallies_ = std::span(reinterpret_cast<const Tally*>(first), plan.model().num_tallies);
    LS_TRY(runner->AllocateScores(plan));
  }
  return runner;
}

absl::Status BatchRunner::PreparePrograms(const JobPlan& plan) {
  for (const BatchProgram& key : BatchProgramsOf(source_.sampler, mode_, source_.share)) {
    LS_TRY_ASSIGN(const Graph graph, BuildGraph(plan, mode_, source_.share.ranks, key));
    LS_TRY_ASSIGN(programs_[key], Program::Compile(graph, device_, timeline_));
  }
  return absl::OkStatus();
}

absl::Status BatchRunner::AllocateScores(const JobPlan& plan) {
  const std::optional<ScorerOptions> options = ScorerOptionsOf(plan);
  if (!options || programs_.empty()) return absl::OkStatus();
  scored_samples_ = programs_.rbegin()->first.size;
  const size_t bytes = scored_samples_ * options->sample_scores() * sizeof(float);
  const int64_t targets = scored_samples_ * plan.data(mode_)->targets->sample_elements();
  LS_TRY_ASSIGN(scores_, Region::OnDevice(device_, bytes));
  LS_TRY_ASSIGN(host_scores_, Region::Pinned(device_, bytes));
  LS_TRY_ASSIGN(host_targets_, Region::Pinned(device_, targets * sizeof(float)));
  ports_[kEvalScoresPort] = &scores_;
  return absl::OkStatus();
}

absl::Status BatchRunner::Score(int64_t samples, Scorer& scorer) {
  const auto used = [&](const Region& region) { return region.size() / scored_samples_ * samples; };
  Region& batch = *ports_[kBatchPort];
  for (Region* region : {&batch, &host_targets_}) LS_TRY(region->BeginUse(stream_));
  LS_TRY(stream_.Copy(host_targets_.data(), batch.data() + source_.layout.TargetsOffset(samples),
                      used(host_targets_)));
  for (Region* region : {&batch, &host_targets_}) LS_TRY(region->EndUse(stream_));
  LS_TRY(Copy(stream_, host_scores_, scores_, used(scores_)));
  for (Region* region : {&host_targets_, &host_scores_}) LS_TRY(region->AwaitIdle());
  scorer.Add(samples, host_scores_.buffer().as<float>(), host_targets_.data());
  return absl::OkStatus();
}

size_t BatchRunner::workspace_bytes() const {
  size_t bytes = 0;
  for (const auto& [key, program] : programs_) bytes = std::max(bytes, program.workspace_bytes());
  return bytes;
}

Strings BatchRunner::fallbacks() const {
  Strings all;
  for (const auto& [key, program] : programs_)
    std::ranges::move(program.fallbacks(), std::back_inserter(all));
  return all;
}

Program* BatchRunner::FindProgram(int64_t micro_batch_size) {
  const auto found = programs_.find({micro_batch_size, false});
  return found == programs_.end() ? nullptr : &found->second;
}

absl::Status BatchRunner::Prefetch(Range steps) {
  source_.steps = steps;
  loader_.reset();
  LS_TRY_ASSIGN(loader_, BatchLoader::Start(registry_, device_, source_));
  return absl::OkStatus();
}

// The span is the stream's wait for the data, since the host's wait may cost the device nothing.
absl::StatusOr<Region*> BatchRunner::NextMicroBatch() {
  Region* batch = nullptr;
  LS_TRY(EnqueueTimed(stream_, timeline_, data_label_, [&] {
    LS_TRY_ASSIGN(batch, loader_->Next());
    return batch->BeginUse(stream_);
  }));
  return batch;
}

absl::StatusOr<BatchSums> BatchRunner::Run(int64_t step, Replica& replica, const Buffer& workspace,
                                           Scorer* scorer) {
  const int64_t batch_size = source_.sampler.BatchAt(step).positions.size();
  const int64_t micro_batches = source_.share.CountMicroBatches(batch_size);
  ports_[kStatePort] = &replica.variables().region();
  ports_[kFrozenPort] = &replica.frozen();
  // The weights are gathered beside the forward pass, and the communicator is then the reducer's.
  const auto finish_gather = [&] {
    return weights_ != nullptr ? weights_->Finish() : absl::OkStatus();
  };
  if (weights_ != nullptr) LS_TRY(weights_->Begin(mode_));
  if (!overlaps_ || micro_batches == 0) LS_TRY(finish_gather());
  LS_TRY(reducer_->Begin(batch_size));
  for (int64_t index = 0; index < micro_batches; ++index) {
    if (index > 0) LS_TRY(rendezvous_.health());  // The next collective may be far off.
    LS_TRY_ASSIGN(ports_[kBatchPort], NextMicroBatch());
    const BatchProgram key = BatchProgram::For(mode_, source_.share, batch_size, index);
    for (int bucket = 0; bucket < reducer_->num_buckets(); ++bucket) {
      ports_[kFirstBucketPort + bucket] = &reducer_->Target(bucket, index);
      if (index == 0 && key.adds) LS_TRY(Zero(stream_, *ports_[kFirstBucketPort + bucket]));
    }
    const auto port_needed = [&](int port) {
      return weights_ != nullptr ? weights_->Await(port) : absl::OkStatus();
    };
    const auto port_done = [&](int port) {
      const int bucket = port - kFirstBucketPort;
      if (bucket < 0 || bucket >= reducer_->num_buckets()) return absl::OkStatus();
      if (tap_ && bucket == 1) LS_TRY(tap_(stream_, *ports_[port]));
      LS_TRY(finish_gather());
      return reducer_->Written(bucket, index);
    };
    const auto exchange = [&](double* values, int64_t count) {
      return exchanger_->Exchange(values, count);
    };
    LS_TRY(programs_.at(key).Run(stream_, workspace, ports_, port_needed, port_done, exchange));
    if (scorer != nullptr) LS_TRY(Score(key.size, *scorer));
  }
  if (micro_batches == 0) LS_TRY(exchanger_->ExchangeZeros());
  LS_TRY_ASSIGN(const SumVerdict verdict, reducer_->Finish(&totals_));
  if (weights_ != nullptr) LS_TRY(weights_->Check());

  LS_TRY(totals_.AwaitIdle());
  static_assert(sizeof(LossTotals) == LossTotals::kCount * sizeof(double));
  const LossTotals totals = *totals_.buffer().as<LossTotals>();
  if (totals.samples != static_cast<double>(batch_size)) {
    return AsFault(fault::kBadReduction,
                   absl::DataLossError(absl::StrCat("the ranks' sums cover ", totals.samples,
                                                    " samples of a batch of ", batch_size)));
  }
  return BatchSums{totals, verdict, tallies_};
}

}  // namespace lockstep
