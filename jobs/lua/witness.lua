#!lua flags=allow-oom
-- Check that Redis still has all that a worker or dispatcher saw in it, and that it will keep it.
-- Request  by; mark, from an earlier reply; is_dispatcher
-- Reply    mark; is_setback if this request found one; is_behind while jobs are left to be put in
--          doubt; memory, with INFO's maxmemory and maxmemory_policy as far as it shows them
-- replica awaited
-- include jobs/running/setback

local function memory()
  local info = redis.pcall("INFO", "memory")
  if type(info) ~= "string" then return {} end
  return {
    maxmemory = tonumber(info:match("\nmaxmemory:(%d+)") or ""),
    maxmemory_policy = info:match("\nmaxmemory_policy:(%S+)"),
  }
end

return reply(function()
  local is_setback = request.mark and setback.notice(request.mark, request.by)
  if request.is_dispatcher then setback.note_dispatcher() end
  local is_behind = setback.review()
  return { mark = setback.mark(), is_setback = is_setback, is_behind = is_behind, memory = memory() }
end)
