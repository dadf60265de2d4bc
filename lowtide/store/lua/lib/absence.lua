-- Most of the keys that a script must ask about are mostly not there. One command can say so of
-- many.
--
-- A library skips its read of a key that is in `absent`, and takes the key out when it writes it.
-- include store/base

local absent = per_run()

-- Returns whether any of these keys exists. If none does, they are noted as absent.
local function look_for(...)
  if call("EXISTS", ...) > 0 then return true end
  local keys = { ... }
  for i = 1, #keys do
    absent[keys[i]] = true
  end
  return false
end
