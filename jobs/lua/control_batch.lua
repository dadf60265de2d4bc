#!lua flags=allow-oom
-- What a person does to a batch: set its budget, or take one step of deleting it.
-- Request  name and by; budget, with note; or else nothing, to delete it
-- Reply    "done", "more", "busy" or "unnamed"; false if there is no such batch
-- replica awaited
-- include admission/audit
-- include admission/shares
-- include jobs/relatives/batch_upkeep
-- include jobs/waiting/waiting

local function set_budget(scope)
  if not shares.exists(scope) then return "unnamed" end
  if (shares.describe(scope) or {}).limit == request.budget then return "done" end
  shares.set_limit(scope, request.budget)
  call("HSET", batches.key(request.name), "paced_from", now_ms)
  audit("budget", scope, request.by, request.note)
  waiting.reconsider(scope)
  wake_workers()
  return "done"
end

return reply(function()
  local flags, scope = batches.find(request.name), batches.scope(request.name)
  if not flags then return false end
  if request.budget then return set_budget(scope) end
  local had_begun, outcome = flags.is_deleted, batch_upkeep.delete(request.name)
  if not had_begun and outcome ~= "busy" then audit("delete", scope, request.by) end
  return outcome
end)
