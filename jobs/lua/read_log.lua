#!lua flags=no-writes
-- A job's log.
-- Request  id, offset
-- Reply    the log from that offset, as a raw value. If it is folded: where its folded part
--          begins, with the whole log and the job's encoded result as raw values
-- include jobs/rq/runs

return reply(function()
  local key = KEY.LOG .. request.id
  local folded_at = tonumber(redis.pcall("HGET", rq.key("job", request.id), "lt_folded") or nil)
  if not folded_at then return {}, { call("GETRANGE", key, request.offset, -1) } end
  return { folded_at = folded_at }, { call("GET", key) or "", rq.return_value(request.id) or "" }
end)
