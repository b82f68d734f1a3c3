// The keys that each map of a job file may have. The parser and the JSON Schema both work from
// these, and docs/job-file.md describes them.

#ifndef LOCKSTEP_LAUNCHER_JOB_FILE_KEYS_H_
#define LOCKSTEP_LAUNCHER_JOB_FILE_KEYS_H_

#include <optional>
#include <string>
#include <vector>

#include "core/base/params.h"

namespace lockstep {

struct Keys {
  // A key that holds a value.
  struct Setting {
    Param param;
    std::string meaning;  // The description that an editor shows.
  };
  // A key whose map or list has a reader of its own.
  struct Part {
    std::string name;
    std::string meaning;
    bool required = false;
  };

  std::vector<Setting> settings;
  std::vector<Part> parts;

  // Stops the process if there is no such setting.
  const Param& ParamOf(std::string_view name) const;
};

Keys RootKeys();
Keys SetupKeys();  // The top-level keys for a command that has no model.

Keys DataKeys();
// These describe data.train if `inherited` is empty. They describe data.eval if `inherited` is the
// format of data.train.
Param FormatParam(const std::optional<std::string>& inherited);
Keys SourceKeys(const std::string& format, const std::optional<std::string>& inherited);
Keys SplitKeys();  // The keys of data.eval when it is a split of data.train.
Keys NormalizeKeys();
Keys AugmentKeys();

// The `type` key, which decides the other keys of a layer, the loss or the optimizer.
Param TypeParam();
// `own` are the settings of that type's entry in the registry.
Keys LayerKeys(const Params& own, bool repeats_layers, size_t index);
Keys LossKeys(const Params& own);
Keys OptimizerKeys(const Params& own);
Keys GroupKeys();  // The keys of each of optimizer.groups.
Keys ModelKeys();
Keys LoraKeys();
// A family's settings. One that is named "a.b" is the key b of the part a, whose keys `part` asks
// for.
Keys ConfigKeys(const Params& own, std::string_view part = "");

Param ScheduleTypeParam();
Keys ScheduleKeys(const std::string& type);
Keys TrainKeys();
Keys EarlyStoppingKeys();
Keys CheckpointKeys();
Keys BestKeys();
Keys ChecksKeys();
Keys ClusterKeys();

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_JOB_FILE_KEYS_H_
