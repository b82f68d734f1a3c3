#include "launcher/protocol/encoding.h"

#include <google/protobuf/io/coded_stream.h>

#include <array>

#include "absl/functional/overload.h"
#include "absl/log/log.h"
#include "core/base/fault.h"
#include "proto/worker.pb.h"

namespace lockstep {
namespace {

template <typename Repeated>
std::vector<typename Repeated::value_type> VectorOf(const Repeated& items) {
  return {items.begin(), items.end()};
}

absl::Status Unreadable() { return absl::InternalError("a peer's message cannot be read"); }

pb::Status ToProto(const absl::Status& from) {
  pb::Status to;
  to.set_code(from.raw_code());
  to.set_message(from.message());
  to.set_fault_kind(FaultKindOf(from));
  for (const int rank : FaultRanksOf(from)) to.add_fault_ranks(rank);
  return to;
}

absl::Status FromProto(const pb::Status& from) {
  return AsFault(from.fault_kind(), {static_cast<absl::StatusCode>(from.code()), from.message()},
                 VectorOf(from.fault_ranks()));
}

pb::DataPosition ToProto(const DataPosition& from) {
  pb::DataPosition to;
  to.set_steps(from.steps);
  to.set_epoch(from.epoch);
  to.set_samples(from.samples);
  return to;
}

DataPosition FromProto(const pb::DataPosition& from) {
  return {from.steps(), from.epoch(), from.samples()};
}

pb::WorkerConfig::Bench ToProto(const BenchPlan& from) {
  pb::WorkerConfig::Bench to;
  to.set_collective(from.collective);
  to.mutable_sizes()->Assign(from.sizes.begin(), from.sizes.end());
  to.set_iterations(from.iterations);
  to.set_warmups(from.warmups);
  return to;
}

BenchPlan FromProto(const pb::WorkerConfig::Bench& from) {
  return {from.collective(), VectorOf(from.sizes()), from.iterations(), from.warmups()};
}

pb::WorkerConfig ToProto(const WorkerConfig& from) {
  pb::WorkerConfig to;
  to.set_task(static_cast<int>(from.task));
  to.set_job_text(from.job_text);
  to.set_coordinator(from.coordinator);
  to.set_token(from.access.token);
  to.set_authority(from.access.authority);
  to.set_local_rank(from.local_rank);
  to.set_incarnation(from.incarnation);
  to.set_node(from.node);
  to.set_round(from.round);
  to.set_first_local_rank(from.first_local_rank);
  to.set_ranks(from.ranks);
  to.set_max_ranks(from.max_ranks);
  to.set_is_in_cluster(from.is_in_cluster);
  to.set_has_remote_peers(from.has_remote_peers);
  to.set_came_late(from.came_late);
  to.set_departs(from.departs);
  to.set_threads(from.threads);
  to.set_cores(from.cores);
  to.set_device(from.device);
  to.mutable_communicators()->Assign(from.communicators.begin(), from.communicators.end());
  to.set_activity_descriptor(from.activity_descriptor);
  to.set_channel_descriptor(from.channel_descriptor);
  for (const auto& [descriptor, path] : from.files) {
    pb::WorkerConfig::File& file = *to.add_files();
    file.set_descriptor_number(descriptor);
    file.set_path(path);
  }
  to.mutable_drills()->Assign(from.drills.begin(), from.drills.end());
  *to.mutable_bench() = ToProto(from.bench);
  to.set_folder(from.folder);
  to.set_run(from.run);
  for (const auto& [key, hash] : from.fingerprints) {
    pb::WorkerConfig::Fingerprint& fingerprint = *to.add_fingerprints();
    fingerprint.set_key(key);
    fingerprint.set_hash(hash);
  }
  *to.mutable_start() = ToProto(from.start);
  to.set_profiles(from.profiles);
  to.set_recomputes(from.recomputes);
  to.set_is_sharded(from.is_sharded);
  to.set_fewest_shards(from.fewest_shards);
  to.set_snapshot_descriptor(from.snapshot_descriptor);
  to.set_groups_follow_ranks(from.groups_follow_ranks);
  return to;
}

WorkerConfig FromProto(const pb::WorkerConfig& from) {
  WorkerConfig to = {.task = static_cast<TaskKind>(from.task()),
                     .job_text = from.job_text(),
                     .coordinator = from.coordinator(),
                     .access = {.token = from.token(), .authority = from.authority()},
                     .local_rank = from.local_rank(),
                     .incarnation = from.incarnation(),
                     .node = from.node(),
                     .round = from.round(),
                     .first_local_rank = from.first_local_rank(),
                     .ranks = from.ranks(),
                     .max_ranks = from.max_ranks(),
                     .is_in_cluster = from.is_in_cluster(),
                     .has_remote_peers = from.has_remote_peers(),
                     .came_late = from.came_late(),
                     .departs = from.departs(),
                     .threads = from.threads(),
                     .cores = from.cores(),
                     .device = from.device(),
                     .communicators = VectorOf(from.communicators()),
                     .activity_descriptor = from.activity_descriptor(),
                     .channel_descriptor = from.channel_descriptor(),
                     .drills = VectorOf(from.drills()),
                     .bench = FromProto(from.bench()),
                     .folder = from.folder(),
                     .run = from.run(),
                     .start = FromProto(from.start()),
                     .profiles = from.profiles(),
                     .recomputes = from.recomputes(),
                     .is_sharded = from.is_sharded(),
                     .fewest_shards = from.fewest_shards(),
                     .groups_follow_ranks = from.groups_follow_ranks(),
                     .snapshot_descriptor = from.snapshot_descriptor()};
  for (const auto& file : from.files())
    to.files.emplace_back(file.descriptor_number(), file.path());
  for (const auto& fingerprint : from.fingerprints())
    to.fingerprints[fingerprint.key()] = fingerprint.hash();
  return to;
}

pb::Record::Step ToProto(const RunEvent::Step& from) {
  pb::Record::Step to;
  to.set_step(from.report.step);
  to.set_epoch(from.report.epoch);
  to.set_loss(from.report.loss);
  to.set_lr(from.report.lr);
  to.set_grad_norm(from.report.grad_norm);
  to.set_samples(from.report.samples);
  to.set_seconds(from.seconds);
  return to;
}

RunEvent::Step FromProto(const pb::Record::Step& from) {
  return {{from.step(), from.epoch(), from.loss(), from.lr(), from.grad_norm(), from.samples()},
          from.seconds()};
}

pb::Record::Eval ToProto(const EvalReport& from) {
  pb::Record::Eval to;
  to.set_step(from.step);
  to.set_loss(from.loss);
  to.set_samples(from.samples);
  if (from.accuracy) to.set_accuracy(*from.accuracy);
  if (from.mae) to.set_mae(*from.mae);
  if (from.rmse) to.set_rmse(*from.rmse);
  if (from.majority_share) to.set_majority_share(*from.majority_share);
  to.set_never_predicted_count(from.never_predicted_count);
  to.mutable_never_predicted()->Assign(from.never_predicted.begin(), from.never_predicted.end());
  for (const EvalReport::ColumnErrors& errors : from.columns) {
    pb::Record::Eval::Column& column = *to.add_columns();
    column.set_name(errors.name);
    column.set_mae(errors.mae);
    column.set_rmse(errors.rmse);
  }
  if (from.f1) to.set_f1(*from.f1);
  if (from.auc) to.set_auc(*from.auc);
  if (from.top5) to.set_top5(*from.top5);
  if (const std::optional<ConfusionMatrix>& matrix = from.confusion) {
    pb::Record::Eval::Confusion& confusion = *to.mutable_confusion();
    confusion.mutable_classes()->Assign(matrix->classes.begin(), matrix->classes.end());
    confusion.set_other_classes(matrix->other_classes);
    confusion.mutable_counts()->Assign(matrix->counts.begin(), matrix->counts.end());
  }
  to.set_is_of_average(from.is_of_average);
  to.set_early_stop(from.early_stop);
  return to;
}

EvalReport FromProto(const pb::Record::Eval& from) {
  EvalReport to = {from.step(), from.loss(), from.samples()};
  if (from.has_accuracy()) to.accuracy = from.accuracy();
  if (from.has_mae()) to.mae = from.mae();
  if (from.has_rmse()) to.rmse = from.rmse();
  if (from.has_majority_share()) to.majority_share = from.majority_share();
  to.never_predicted_count = from.never_predicted_count();
  to.never_predicted = VectorOf(from.never_predicted());
  for (const pb::Record::Eval::Column& column : from.columns())
    to.columns.push_back({column.name(), column.mae(), column.rmse()});
  if (from.has_f1()) to.f1 = from.f1();
  if (from.has_auc()) to.auc = from.auc();
  if (from.has_top5()) to.top5 = from.top5();
  if (from.has_confusion()) {
    const pb::Record::Eval::Confusion& matrix = from.confusion();
    to.confusion = {VectorOf(matrix.classes()), matrix.other_classes(), VectorOf(matrix.counts())};
  }
  to.is_of_average = from.is_of_average();
  to.early_stop = from.early_stop();
  return to;
}

pb::Record::Pace ToProto(const PaceReport& from) {
  pb::Record::Pace to;
  to.set_step(from.step);
  to.set_steps(from.steps);
  to.set_fastest(from.fastest);
  to.set_median(from.median);
  to.set_slowest(from.slowest);
  to.set_slowest_rank(from.slowest_rank);
  to.mutable_work()->Assign(from.work.begin(), from.work.end());
  return to;
}

PaceReport FromProto(const pb::Record::Pace& from) {
  return {from.step(),    from.steps(),        from.fastest(),       from.median(),
          from.slowest(), from.slowest_rank(), VectorOf(from.work())};
}

pb::Record::Fault ToProto(const RunEvent::Fault& from) {
  pb::Record::Fault to;
  to.set_step(from.step);
  to.mutable_ranks()->Assign(from.ranks.begin(), from.ranks.end());
  to.set_message(from.message);
  to.set_kind(from.kind);
  to.set_action(from.action);
  to.mutable_during()->Assign(from.during.begin(), from.during.end());
  return to;
}

RunEvent::Fault FromProto(const pb::Record::Fault& from) {
  return {from.step(), VectorOf(from.ranks()), from.message(),
          from.kind(), from.action(),          VectorOf(from.during())};
}

pb::Record::Fallback ToProto(const Fallback& from) {
  pb::Record::Fallback to;
  to.set_message(from.message);
  to.mutable_ranks()->Assign(from.ranks.begin(), from.ranks.end());
  return to;
}

Fallback FromProto(const pb::Record::Fallback& from) {
  return {from.message(), VectorOf(from.ranks())};
}

pb::Record::BenchResult ToProto(const BenchResult& from) {
  pb::Record::BenchResult to;
  to.set_size(from.bytes);
  to.set_count(from.count);
  to.set_seconds(from.seconds);
  to.set_skew(from.skew);
  to.set_algbw(from.algbw);
  to.set_busbw(from.busbw);
  to.set_wrong(from.wrong);
  to.set_communicator(from.communicator);
  return to;
}

BenchResult FromProto(const pb::Record::BenchResult& from) {
  return {from.size(),  from.count(), from.seconds(), from.skew(),
          from.algbw(), from.busbw(), from.wrong(),   from.communicator()};
}

pb::Record::LinkResult ToProto(const LinkResult& from) {
  pb::Record::LinkResult to;
  to.set_communicator(from.communicator);
  to.set_from(from.from);
  to.set_to(from.to);
  to.set_from_device(from.from_device);
  to.set_to_device(from.to_device);
  to.set_from_host(from.from_host);
  to.set_to_host(from.to_host);
  to.set_verdict(static_cast<int>(from.verdict));
  to.set_detail(from.detail);
  to.set_gb_per_second(from.gb_per_second);
  return to;
}

LinkResult FromProto(const pb::Record::LinkResult& from) {
  return {from.communicator(), from.from(),
          from.to(),           from.from_device(),
          from.to_device(),    from.from_host(),
          from.to_host(),      static_cast<LinkResult::Verdict>(from.verdict()),
          from.detail(),       from.gb_per_second()};
}

void SetEvent(const RunEvent& event, pb::Record& to) {
  to.set_time(event.time);
  std::visit(
      absl::Overload{[&](const RunEvent::Step& step) { *to.mutable_step() = ToProto(step); },
                     [&](const EvalReport& eval) { *to.mutable_eval() = ToProto(eval); },
                     [&](const PaceReport& pace) { *to.mutable_pace() = ToProto(pace); },
                     [&](const RunEvent::Fault& fault) { *to.mutable_fault() = ToProto(fault); },
                     [&](const Fallback& slow) { *to.mutable_fallback() = ToProto(slow); },
                     [](const auto&) { LOG(FATAL) << "only a launcher makes this kind of event"; }},
      event.what);
}

pb::Record ToProto(const NumberedRecord& from) {
  pb::Record to;
  to.set_generation(from.generation);
  to.set_index(from.index);
  std::visit(absl::Overload{[&](const RunEvent& event) { SetEvent(event, to); },
                            [&](const Connected& connected) {
                              to.set_connected_communicator(connected.communicator);
                            },
                            [&](const BenchResult& bench) { *to.mutable_bench() = ToProto(bench); },
                            [&](const LinkResult& link) { *to.mutable_link() = ToProto(link); },
                            [&](const TrialVerdict& verdict) {
                              *to.mutable_trial_verdict() = ToProto(verdict.flaw);
                            }},
             from.record);
  return to;
}

absl::StatusOr<NumberedRecord> FromProto(const pb::Record& from) {
  const auto numbered = [&](Record record) {
    return NumberedRecord{from.generation(), from.index(), std::move(record)};
  };
  switch (from.what_case()) {
    case pb::Record::kStep:
      return numbered(RunEvent{from.time(), FromProto(from.step())});
    case pb::Record::kEval:
      return numbered(RunEvent{from.time(), FromProto(from.eval())});
    case pb::Record::kPace:
      return numbered(RunEvent{from.time(), FromProto(from.pace())});
    case pb::Record::kFault:
      return numbered(RunEvent{from.time(), FromProto(from.fault())});
    case pb::Record::kFallback:
      return numbered(RunEvent{from.time(), FromProto(from.fallback())});
    case pb::Record::kConnectedCommunicator:
      return numbered(Connected{from.connected_communicator()});
    case pb::Record::kBench:
      return numbered(FromProto(from.bench()));
    case pb::Record::kLink:
      return numbered(FromProto(from.link()));
    case pb::Record::kTrialVerdict:
      return numbered(TrialVerdict{FromProto(from.trial_verdict())});
    case pb::Record::WHAT_NOT_SET:
      break;
  }
  return Unreadable();
}

pb::RankProfile ToProto(const RankProfile& from) {
  pb::RankProfile to;
  to.set_host(from.host);
  to.set_clock(from.clock);
  to.set_first_step(from.first_step);
  for (const Timeline::Label& label : from.recording.labels) {
    pb::RankProfile::Label& added = *to.add_labels();
    added.set_kind(static_cast<int>(label.kind));
    added.set_name(label.name);
    added.set_detail(label.detail);
    added.set_flops(label.flops);
  }
  int64_t end = 0;
  for (const Timeline::Span& span : from.recording.spans) {
    to.add_span_labels(span.label);
    to.add_span_end_differences(span.end - std::exchange(end, span.end));
    to.add_span_lengths(span.end - span.start);
  }
  return to;
}

RankProfile FromProto(const pb::RankProfile& from) {
  RankProfile to = {from.host(), from.clock(), from.first_step()};
  for (const auto& label : from.labels()) {
    to.recording.labels.push_back(
        {static_cast<Timeline::Kind>(label.kind()), label.name(), label.detail(), label.flops()});
  }
  int64_t end = 0;
  for (int i = 0; i < from.span_labels_size(); ++i) {
    end += from.span_end_differences().at(i);
    to.recording.spans.push_back({from.span_labels(i), end - from.span_lengths().at(i), end});
  }
  return to;
}

pb::Notice ToProto(const Notice& from) {
  pb::Notice to;
  std::visit(
      absl::Overload{[&](const notice::Written& written) {
                       to.set_step(written.step);
                       to.mutable_written()->set_file(static_cast<int>(written.file));
                       to.mutable_written()->set_draft(written.draft);
                       *to.mutable_written()->mutable_error() = ToProto(written.error);
                     },
                     [&](const notice::Damaged& damaged) {
                       to.set_step(damaged.step);
                       to.set_damaged(damaged.message);
                     },
                     [&](const notice::Loaded& loaded) {
                       to.set_step(loaded.step);
                       to.set_loaded(true);
                     },
                     [&](const notice::Finding& finding) {
                       to.set_step(finding.step);
                       *to.mutable_finding() = ToProto(finding.fault);
                     },
                     [&](const notice::Note& note) { to.set_note(note.text); },
                     [&](const notice::Profiles& profiles) {
                       pb::Notice::Profiles& all = *to.mutable_profiles();
                       for (const RankProfile& rank : profiles.ranks)
                         *all.add_ranks() = ToProto(rank);
                     },
                     [&](const notice::StopAsked& stop) { to.set_stop_signal(stop.signal); }},
      from);
  return to;
}

notice::Profiles FromProto(const pb::Notice::Profiles& from) {
  notice::Profiles to;
  for (const pb::RankProfile& rank : from.ranks()) to.ranks.push_back(FromProto(rank));
  return to;
}

absl::StatusOr<Notice> FromProto(const pb::Notice& from) {
  switch (from.what_case()) {
    case pb::Notice::kWritten:
      return notice::Written{static_cast<notice::Written::File>(from.written().file()), from.step(),
                             from.written().draft(), FromProto(from.written().error())};
    case pb::Notice::kDamaged:
      return notice::Damaged{from.step(), from.damaged()};
    case pb::Notice::kLoaded:
      return notice::Loaded{from.step()};
    case pb::Notice::kFinding:
      return notice::Finding{from.step(), FromProto(from.finding())};
    case pb::Notice::kNote:
      return notice::Note{from.note()};
    case pb::Notice::kProfiles:
      return FromProto(from.profiles());
    case pb::Notice::kStopSignal:
      return notice::StopAsked{from.stop_signal()};
    case pb::Notice::WHAT_NOT_SET:
      break;
  }
  return Unreadable();
}

pb::WorkerMessage ToProto(const WorkerMessage& from) {
  pb::WorkerMessage to;
  std::visit(
      absl::Overload{[&](const NumberedRecord& record) { *to.mutable_record() = ToProto(record); },
                     [&](const EnterGroup& enter) { to.set_enter_generation(enter.generation); },
                     [&](const Notice& notice) { *to.mutable_notice() = ToProto(notice); },
                     [&](const SaveRequest& request) {
                       to.mutable_save_request()->set_occasion(static_cast<int>(request.occasion));
                       to.mutable_save_request()->set_is_first(request.is_first);
                     },
                     [&](ExitReason reason) { to.set_exit_reason(static_cast<int>(reason)); },
                     [&](FatalReason reason) { to.set_fatal_reason(static_cast<int>(reason)); }},
      from);
  return to;
}

absl::StatusOr<WorkerMessage> FromProto(const pb::WorkerMessage& from) {
  switch (from.kind_case()) {
    case pb::WorkerMessage::kRecord:
      return FromProto(from.record());
    case pb::WorkerMessage::kEnterGeneration:
      return EnterGroup{from.enter_generation()};
    case pb::WorkerMessage::kNotice:
      return FromProto(from.notice());
    case pb::WorkerMessage::kSaveRequest:
      return SaveRequest{static_cast<SaveRequest::Occasion>(from.save_request().occasion()),
                         from.save_request().is_first()};
    case pb::WorkerMessage::kExitReason:
      return static_cast<ExitReason>(from.exit_reason());
    case pb::WorkerMessage::kFatalReason:
      return static_cast<FatalReason>(from.fatal_reason());
    case pb::WorkerMessage::KIND_NOT_SET:
      break;
  }
  return Unreadable();
}

pb::LauncherReply ToProto(const LauncherReply& from) {
  pb::LauncherReply to;
  to.set_save_step(static_cast<int>(from.save_step));
  if (from.writers) {
    to.mutable_writers()->set_begin(from.writers->begin);
    to.mutable_writers()->set_end(from.writers->end);
  }
  return to;
}

LauncherReply FromProto(const pb::LauncherReply& from) {
  LauncherReply to = {.save_step = static_cast<SaveStep>(from.save_step())};
  if (from.has_writers()) to.writers = Range{from.writers().begin(), from.writers().end()};
  return to;
}

pb::Findings ToProto(const Findings& from) {
  pb::Findings to;
  *to.mutable_finding() = ToProto(from.finding);
  to.set_finding_step(from.finding_step);
  to.set_rung(from.rung);
  to.set_last_link_fault_rung(from.last_link_fault.rung);
  to.set_last_link_fault_step(from.last_link_fault.step);
  to.set_last_roll_back(from.last_roll_back);
  if (from.agreed_step) to.set_agreed_step(*from.agreed_step);
  to.set_unsaved_best(from.unsaved_best);
  if (from.progress) to.set_progress(*from.progress);
  to.set_is_damage(from.is_damage);
  to.set_is_incurable(from.is_incurable);
  to.set_damage_roll_backs_step(from.damage_roll_backs.step);
  to.set_damage_roll_backs_count(from.damage_roll_backs.count);
  return to;
}

Findings FromProto(const pb::Findings& from) {
  Findings to = {
      .finding = FromProto(from.finding()),
      .finding_step = from.finding_step(),
      .rung = from.rung(),
      .last_link_fault = {from.last_link_fault_rung(), from.last_link_fault_step()},
      .last_roll_back = from.last_roll_back(),
      .unsaved_best = from.unsaved_best(),
      .is_damage = from.is_damage(),
      .is_incurable = from.is_incurable(),
      .damage_roll_backs = {from.damage_roll_backs_step(), from.damage_roll_backs_count()}};
  if (from.has_agreed_step()) to.agreed_step = from.agreed_step();
  if (from.has_progress()) to.progress = from.progress();
  return to;
}

pb::BenchTimings ToProto(const BenchTimings& from) {
  pb::BenchTimings to;
  to.mutable_waited()->Assign(from.waited.begin(), from.waited.end());
  to.mutable_took()->Assign(from.took.begin(), from.took.end());
  to.set_wrong(from.wrong);
  return to;
}

BenchTimings FromProto(const pb::BenchTimings& from) {
  return {VectorOf(from.waited()), VectorOf(from.took()), from.wrong()};
}

pb::LinkSpeeds ToProto(const LinkSpeeds& from) {
  pb::LinkSpeeds to;
  to.mutable_gb_per_second()->Assign(from.gb_per_second.begin(), from.gb_per_second.end());
  return to;
}

LinkSpeeds FromProto(const pb::LinkSpeeds& from) { return {VectorOf(from.gb_per_second())}; }

pb::StartingPoint ToProto(const StartingPoint& from) {
  pb::StartingPoint to;
  to.set_is_finished(from.is_finished);
  *to.mutable_position() = ToProto(from.position);
  to.set_micro_batch_size(from.micro_batch_size);
  to.set_auto_micro_batch_size(from.auto_micro_batch_size);
  to.set_groups_follow_ranks(from.groups_follow_ranks);
  to.set_record(from.record);
  return to;
}

StartingPoint FromProto(const pb::StartingPoint& from) {
  return {from.is_finished(),           FromProto(from.position()), from.micro_batch_size(),
          from.auto_micro_batch_size(), from.groups_follow_ranks(), from.record()};
}

pb::RoundPlan ToProto(const RoundPlan& from) {
  pb::RoundPlan to;
  to.mutable_communicators()->Assign(from.communicators.begin(), from.communicators.end());
  return to;
}

RoundPlan FromProto(const pb::RoundPlan& from) { return {VectorOf(from.communicators())}; }

pb::ProbeResult ToProto(const ProbeResult& from) {
  pb::ProbeResult to;
  to.set_is_available(from.is_available);
  to.set_detail(from.detail);
  return to;
}

ProbeResult FromProto(const pb::ProbeResult& from) { return {from.is_available(), from.detail()}; }

}  // namespace

template <typename Message>
std::string EncodeMessage(const Message& message) {
  return ToProto(message).SerializeAsString();
}

template <typename Message>
absl::StatusOr<Message> DecodeMessage(std::string_view bytes) {
  decltype(ToProto(std::declval<Message>())) proto;
  if (!proto.ParseFromString(bytes)) return Unreadable();
  return FromProto(proto);
}

template std::string EncodeMessage(const WorkerConfig&);
template absl::StatusOr<WorkerConfig> DecodeMessage(std::string_view);
template std::string EncodeMessage(const WorkerMessage&);
template absl::StatusOr<WorkerMessage> DecodeMessage(std::string_view);
template std::string EncodeMessage(const LauncherReply&);
template absl::StatusOr<LauncherReply> DecodeMessage(std::string_view);
template std::string EncodeMessage(const RankProfile&);
template absl::StatusOr<RankProfile> DecodeMessage(std::string_view);
template std::string EncodeMessage(const Findings&);
template absl::StatusOr<Findings> DecodeMessage(std::string_view);
template std::string EncodeMessage(const BenchTimings&);
template absl::StatusOr<BenchTimings> DecodeMessage(std::string_view);
template std::string EncodeMessage(const LinkSpeeds&);
template absl::StatusOr<LinkSpeeds> DecodeMessage(std::string_view);
template std::string EncodeMessage(const StartingPoint&);
template absl::StatusOr<StartingPoint> DecodeMessage(std::string_view);
template std::string EncodeMessage(const RoundPlan&);
template absl::StatusOr<RoundPlan> DecodeMessage(std::string_view);
template std::string EncodeMessage(const ProbeResult&);
template absl::StatusOr<ProbeResult> DecodeMessage(std::string_view);

std::string Frame(std::string_view encoded) {
  std::array<uint8_t, 5> length{};  // The longest varint of 32 bits.
  uint8_t* const end =
      google::protobuf::io::CodedOutputStream::WriteVarint32ToArray(encoded.size(), length.data());
  return std::string(length.data(), end).append(encoded);
}

std::optional<std::string_view> TakeFrame(std::string_view& stream) {
  google::protobuf::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(stream.data()),
                                               static_cast<int>(stream.size()));
  uint32_t length = 0;
  if (!input.ReadVarint32(&length)) return std::nullopt;
  const std::string_view rest = stream.substr(input.CurrentPosition());
  if (rest.size() < length) return std::nullopt;
  stream = rest.substr(length);
  return rest.substr(0, length);
}

}  // namespace lockstep
