#!lua flags=allow-oom
-- Let the fleet in again.
-- Request  progress, its key; by
-- replica awaited
-- include admission/audit

return reply(function()
  call("DEL", KEY.MIGRATION, request.progress)
  audit("migrate", "global", request.by, "to storage format " .. FORMAT)
  return true
end)
