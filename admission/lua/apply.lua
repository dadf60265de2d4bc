#!lua
-- Replace the policy, and nothing else: pauses, buckets and spent money stay.
-- Request  fields, providers, tables (whose tables follow in ARGV), by,
--          changes, replaces (optional: do nothing unless this revision is in force)
-- Reply    whether it was replaced
-- replica awaited
-- include admission/audit
-- include admission/policy

-- `apply` goes on to write these, and is how a damaged one is mended.
local TYPES =
  { [KEY.PROVIDERS] = "set", [KEY.HANDLER_PLACES] = "set", [KEY.APPLIED_FILE] = "string" }

return reply(function()
  if request.replaces and request.replaces ~= policy.revision then return false end
  for key, wanted in pairs(TYPES) do
    if call("TYPE", key).ok ~= wanted then call("DEL", key) end
  end

  for _, provider in ipairs(call("SMEMBERS", KEY.PROVIDERS)) do
    call("DEL", KEY.PEAK_TABLE .. provider)
  end
  call("DEL", KEY.POLICY)

  for field, value in pairs(request.fields) do
    call("HSET", KEY.POLICY, field, value)
  end
  for index, provider in ipairs(request.tables) do
    call("SET", KEY.PEAK_TABLE .. provider, ARGV[3 + index])
  end
  for _, provider in ipairs(request.providers) do
    call("SADD", KEY.PROVIDERS, provider)
  end
  call("SET", KEY.FORMAT, FORMAT)

  if request.changes and request.fields.revision ~= policy.revision then
    audit("apply", "policy", request.by, request.changes)
  end
  wake_workers(true)
  return true
end)
