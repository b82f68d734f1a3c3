#include "core/train/committer.h"

namespace lockstep {

absl::StatusOr<std::unique_ptr<Committer>> Committer::Create(const JobPlan& plan, Replica& replica,
                                                             Device& device,
                                                             std::span<Region* const> sums,
                                                             Timeline* timeline) {
  std::unique_ptr<Committer> committer(new Committer(plan, replica, device));
  ShardSet* const shards = committer->shards_ =
      replica.shards() != nullptr ? &replica.shards()->set() : nullptr;
  LS_TRY_ASSIGN(const CommitGraph commit, BuildCommitGraph(plan.job(), plan.model(), plan.layout(),
                                                           device.info().kind, shards));
  LS_TRY_ASSIGN(committer->program_, Program::Compile(commit.graph, device, timeline));
  committer->reports_checksums_ = commit.reports_checksums;
  LS_TRY_ASSIGN(committer->pinned_scalars_, Region::Pinned(device, commit.scalars_bytes()));
  LS_TRY_ASSIGN(committer->scalars_, Region::OnDevice(device, commit.scalars_bytes()));

  std::vector<Region*>& ports = committer->ports_;
  ports.resize(kFirstBucketPort);
  ports[kStatePort] = &replica.variables().region();
  ports[kScalarsPort] = &committer->scalars_;
  ports[kChecksumsPort] = &(shards != nullptr ? shards->checksum() : replica.checksum()).reports();
  if (shards != nullptr) ports[kShardsPort] = &shards->region();
  ports.insert(ports.end(), sums.begin(), sums.end());
  return committer;
}

std::function<absl::Status()> Committer::Postpone(int64_t step, const StepScalars& scalars) const {
  std::vector<Buffer> sums;
  for (const Region* sum : std::span(ports_).subspan(kFirstBucketPort))
    sums.push_back(sum->buffer());
  return [&plan = plan_, &replica = replica_, &device = device_, sums, step, scalars] {
    std::vector<Region> regions(sums.size());
    std::vector<Region*> ports;
    for (Region& region : regions) {
      LS_TRY_ASSIGN(region, Region::Over(device, sums[ports.size()]));
      ports.push_back(&region);
    }
    LS_TRY_ASSIGN(const auto committer, Create(plan, replica, device, ports, /*timeline=*/nullptr));
    LS_TRY_ASSIGN(const Buffer workspace, device.Allocate(committer->program().workspace_bytes()));
    absl::Status status = committer->Run(step, scalars, workspace);
    status.Update(replica.stream().Synchronize());
    return status;
  };
}

absl::Status Committer::Run(int64_t step, const StepScalars& scalars, const Buffer& workspace) {
  Stream& stream = replica_.stream();
  LS_TRY(pinned_scalars_.AwaitIdle());
  plan_.commit().WriteScalars(plan_.job(), step, plan_.total_steps(), scalars,
                              pinned_scalars_.data());
  LS_TRY(Copy(stream, scalars_, pinned_scalars_, scalars_.size()));
  const auto run = [&] { return program_.Run(stream, workspace, ports_); };
  return replica_.checksum().Follow(
      *ports_[kStatePort], reports_checksums_ && shards_ == nullptr, [&] {
        return shards_ != nullptr
                   ? shards_->checksum().Follow(shards_->region(), reports_checksums_, run)
                   : run();
      });
}

}  // namespace lockstep
