-- The record of who changed what may start, why and when.
-- include admission/base

local function audit(action, scope, by, reason)
  local entry = { at = now_ms, action = action, scope = scope, by = by, reason = reason or "" }
  call("XADD", "lowtide:audit", "MAXLEN", "~", 10000, "*", from_map(entry))
end
