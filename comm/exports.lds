{
  global: lockstep_*;
  local: *;
};
