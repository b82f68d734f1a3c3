#include "launcher/preflight/hub.h"

#include <array>
#include <set>

#include "absl/strings/match.h"
#include "core/base/file.h"
#include "core/base/text.h"
#include "launcher/job_file/hub_name.h"
#include "launcher/job_file/values.h"
#include "launcher/python/python.h"
#include "launcher/run/names.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// A key of the job that takes a folder or a Hub name.
struct HubKey {
  const char* section;
  const char* name;
  const char* part;           // Its small files, as one of the PARTS of python/lockstep/hub.py.
  const char* read_with_job;  // The file among them that ReadJobFile needs, if it needs one.
};
constexpr HubKey kPretrainedKey = {"model", "pretrained", "settings", "config.json"};
constexpr HubKey kTokenizerKey = {"data", "tokenizer", "tokenizer", nullptr};
constexpr HubKey kAdapterKey = {"model", "adapter", "adapter", "adapter_config.json"};
constexpr std::array kHubKeys = {kPretrainedKey, kAdapterKey, kTokenizerKey};

template <typename Node>
Node* EntryOf(Node& tree, const HubKey& key) {
  Node* section = tree.Find(key.section);
  Node* entry = section != nullptr ? section->Find(key.name) : nullptr;
  return entry != nullptr && entry->is(YamlNode::Kind::kScalar) ? entry : nullptr;
}

// It is empty if there is no such run, or if that had no such key.
std::string ValueInRun(const fs::path& run, const HubKey& key) {
  if (run.empty()) return "";
  const fs::path path = run / run_file::kJob;
  const YamlNode job =
      ParseYaml(ReadFile(path, kMaxYamlBytes).value_or(""), path).value_or(YamlNode());
  const YamlNode* entry = EntryOf(job, key);
  return entry != nullptr ? entry->text : "";
}

// Gives the name, pinned.
absl::StatusOr<HubName> FetchPart(HubName wanted, const std::string& part) {
  // Asking twice would cost a second timeout on a machine that cannot reach the Hub.
  static auto& fetched = *new std::set<fs::path>;
  if (!wanted.commit.empty() && fetched.contains(wanted.Folder() / part)) return wanted;
  const std::string revision = wanted.commit.empty() ? wanted.branch : wanted.commit;
  LS_TRY_ASSIGN(Python python, Python::Start());
  LS_TRY_ASSIGN(wanted.commit,
                python.Call<std::string>("fetch_from_hub", {{"name", wanted.name},
                                                            {"revision", revision},
                                                            {"part", part},
                                                            {"cache", HubCache().string()}}));
  fetched.insert(wanted.Folder() / part);
  return wanted;
}

absl::Status FetchPartOf(const JobFile& file, const HubKey& key, const std::string& part) {
  const YamlNode* entry = EntryOf(file.resolved, key);
  const auto pinned = HubName::ParsePinned(entry != nullptr ? entry->text : "");
  return pinned ? At(entry->origin, FetchPart(*pinned, part).status()) : absl::OkStatus();
}

// A value such as data/smolm2, where there is a folder `data`, is most likely a mistyped path.
// Whoever has that name on the Hub must not get to supply the model.
absl::Status CheckIsNoMistypedPath(const fs::path& text) {
  std::error_code ignored;
  if (!fs::is_directory(text.parent_path(), ignored)) return absl::OkStatus();
  Strings folders;
  for (const auto& entry : fs::directory_iterator(text.parent_path(), ignored)) {
    if (entry.is_directory(ignored)) folders.push_back(entry.path());
  }
  const std::string* guess = FindCloseMatch(text.string(), folders);
  return Invalid(text.string(), " is not a folder, though ", text.parent_path().string(), " is; ",
                 guess != nullptr ? absl::StrCat("did you mean ", *guess, "?") : "mend the path.",
                 " For the Hub's model of that name, write ", text.string(), "@main");
}

// Whether the job holds all its folders' settings itself, as a run's job.yaml does.
bool HasTakenInSettings(const YamlNode& model) {
  const YamlNode* flag = model.Find("read_config");
  return flag != nullptr &&
         !std::get<bool>(ReadValue(Optional(flag->key, ParamType::kBool), *flag).value_or(true));
}

// Gives nullopt for a path.
absl::StatusOr<std::optional<HubName>> PinValue(const YamlNode& tree, const HubKey& key,
                                                const std::string& text, const fs::path& run) {
  if (absl::StrContains(text, "://"))
    return Invalid("'", key.name, "' takes no address; write a folder, or a name as OWNER/MODEL");
  std::optional<HubName> written = HubName::Parse(text);
  if (!written) return written;
  const std::string earlier = ValueInRun(run, key);
  const std::optional<HubName> of_run = HubName::ParsePinned(earlier);
  const bool is_of_run = of_run && of_run->name == written->name &&
                         of_run->branch == written->branch &&
                         (written->commit.empty() || written->commit == of_run->commit);
  if (is_of_run || !written->commit.empty()) {
    const HubName& pinned = is_of_run ? *of_run : *written;
    if (key.read_with_job == nullptr ||
        (is_of_run && (HasTakenInSettings(*tree.Find(key.section)) ||
                       Exists(pinned.Folder() / key.read_with_job)))) {
      return pinned;
    }
    return FetchPart(pinned, key.part);
  }
  std::error_code ignored;
  if (IsTaken(text) || earlier == fs::absolute(text, ignored)) return std::nullopt;
  if (absl::StrContains(text, '@')) return FetchPart(*written, key.part);
  LS_TRY(CheckIsNoMistypedPath(text));
  return At(absl::StrCat(text, " is not a folder, so it is taken for a name on the Hub"),
            FetchPart(*written, key.part));
}

}  // namespace

absl::Status PinHubNames(YamlNode& tree, const fs::path& run) {
  for (const HubKey& key : kHubKeys) {
    YamlNode* entry = EntryOf(tree, key);
    if (entry == nullptr) continue;
    LS_TRY_ASSIGN(const std::string text, At(entry->origin, ExpandPath(entry->text)));
    LS_TRY_ASSIGN(const auto pinned, At(entry->origin, PinValue(tree, key, text, run)));
    if (pinned) entry->text = pinned->Format();
  }
  return absl::OkStatus();
}

absl::Status FetchHubTokenizer(JobFile& file) {
  DataSpec& data = file.job.data;
  if (data.record.empty()) LS_TRY(FetchPartOf(file, kPretrainedKey, kPretrainedKey.part));
  const std::string of_run = ValueInRun(fs::path(data.record).parent_path(), kTokenizerKey);
  const YamlNode* named = EntryOf(file.resolved, kTokenizerKey);
  if (named == nullptr || named->text != of_run)
    return FetchPartOf(file, kTokenizerKey, kTokenizerKey.part);
  // The run's copy stands in for a folder that is not there, while the cache may hold only a part.
  if (HubName::ParsePinned(of_run)) data.tokenizer = of_run;
  return absl::OkStatus();
}

absl::Status FetchHubFiles(JobFile& file) {
  LS_TRY(FetchHubTokenizer(file));
  const Job& job = file.job;
  if (!job.frozen_source.empty()) return absl::OkStatus();  // It goes on from a checkpoint.
  LS_TRY(FetchPartOf(file, kAdapterKey, kAdapterKey.part));
  if (!job.model.weights.empty() || Exists(fs::path(job.model.pretrained) / run_file::kModel))
    return absl::OkStatus();
  return FetchPartOf(file, kPretrainedKey, "weights");
}

absl::Status FetchWholeModel(const JobFile& file) {
  LS_TRY(FetchPartOf(file, kPretrainedKey, kPretrainedKey.part));
  return FetchPartOf(file, kPretrainedKey, "weights");
}

}  // namespace lockstep
