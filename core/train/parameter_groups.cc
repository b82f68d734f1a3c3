#include "core/train/parameter_groups.h"

#include <map>

namespace lockstep {
namespace {

// Gives the index of each parameter, by each of its names.
std::map<std::string, int> ParametersByName(const Model& model) {
  std::map<std::string, int> indices;
  for (int i = 0; i < std::ssize(model.variables); ++i) {
    if (model.variables[i].is_parameter) indices[model.variables[i].name] = i;
  }
  for (const auto& [alias, name] : model.aliases) {
    if (const auto found = indices.find(name); found != indices.end())
      indices.emplace(alias, found->second);
  }
  return indices;
}

absl::Status CheckGroup(const ParameterGroup& group, const Model& model,
                        const std::map<std::string, int>& parameters) {
  const auto& [globs, origin] = group.match;
  if (globs.empty()) return At(origin, Invalid("a group's match is empty; list its patterns"));
  if (!group.lr && !group.weight_decay)
    return At(origin, Invalid("a group changes nothing; give it an lr or a weight_decay"));
  Strings names;
  names.reserve(parameters.size());
  for (const auto& [name, index] : parameters) names.push_back(name);
  LS_TRY(CheckAllMatch(group.match, "match", names));
  for (const std::string& glob : globs) {
    const Patterns one = {{glob}};
    const auto is_trained_match = [&](const auto& parameter) {
      return !model.variables[parameter.second].frozen && Matches(one, parameter.first);
    };
    if (std::ranges::any_of(parameters, is_trained_match)) continue;
    return At(origin, Invalid("the group's pattern '", glob,
                              "' matches only frozen tensors; remove it, or let them train"));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<int>> AssignGroups(std::span<const ParameterGroup> groups,
                                              const Model& model) {
  const std::map<std::string, int> parameters = ParametersByName(model);
  std::vector<int> assigned(model.variables.size());
  int number = 0;
  for (const ParameterGroup& group : groups) {
    ++number;
    LS_TRY(CheckGroup(group, model, parameters));
    for (const auto& [name, index] : parameters) {
      const Variable& variable = model.variables[index];
      if (variable.frozen || !Matches(group.match, name)) continue;
      const int earlier = std::exchange(assigned[index], number);
      if (earlier == 0 || earlier == number) continue;
      return At(group.match.origin,
                Invalid("tensor '", name, "'",
                        name == variable.name ? "" : ", which is also '" + variable.name + "',",
                        " is in optimizer.groups.", earlier - 1, " and in optimizer.groups.",
                        number - 1, "; narrow their patterns, so that it is in one"));
    }
  }
  return assigned;
}

}  // namespace lockstep
