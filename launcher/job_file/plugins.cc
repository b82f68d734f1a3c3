#include "launcher/job_file/plugins.h"

#include "core/plugin/plugin.h"
#include "launcher/job_file/values.h"

namespace lockstep {

absl::Status LoadPlugins(YamlNode& job, Registry& registry) {
  YamlNode* list = job.Find("plugins");
  if (list == nullptr || list->is(YamlNode::Kind::kNull)) return absl::OkStatus();
  if (!list->is(YamlNode::Kind::kList))
    *list = {YamlNode::Kind::kList, list->key, list->origin, "", false, false, {*list}};
  const Param param = Required("plugins", ParamType::kPath);
  for (YamlNode& item : list->children) {
    LS_TRY_ASSIGN(const Attr path, ReadValue(param, item));
    LS_TRY(At(item.origin, LoadPlugin(std::get<std::string>(path), registry)));
    item.text = WriteValue(param, path).text;
  }
  return absl::OkStatus();
}

}  // namespace lockstep
