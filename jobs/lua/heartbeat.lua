#!lua flags=allow-oom
-- Renew a worker's leases and its record, or remove the record when it leaves.
-- Request  worker, rq_record, executions: {job id, execution id, {place, silent_ms}}, is_leaving
-- Reply    stop, the executions that should end; maintenance for RQ's own code; lease_ms;
--          deletions, which grows when hosts have files to remove
-- include jobs/records/record
-- include jobs/running/reservations
-- include jobs/running/workers
-- include jobs/waiting/fitness
-- include jobs/waiting/lines

local function find_maintenance(worker)
  local owed = { ended = call("SRANDMEMBER", KEY.RQ_MAINTENANCE, 50), due = {}, ready = {} }
  for _, provider in ipairs(worker.queues) do
    if worker.providers or record.has_stock(provider) then
      if rq.has_due(provider) then table.insert(owed.due, provider) end
      if rq.has_ready(provider) then table.insert(owed.ready, provider) end
    end
  end
  return owed
end

-- A worker that has just started may have a newer key than the one that was refused.
local function welcome(worker)
  -- Its `queues` will not do, since it has yet to read the policy that names them.
  for _, scope in ipairs(call("HKEYS", KEY.HOLDS)) do
    local provider = scope:match("^provider:(.+)")
    local is_refused = provider and (hold.find(scope) or {}).cause == "bad_credentials"
    if is_refused and fitness.can_run(worker, provider) then
      hold.lift(scope, "worker " .. worker.name)
      lines.open(scope)
    end
  end
end

return reply(function()
  local worker, stop = request.worker, {}
  for _, pair in ipairs(request.executions) do
    local id, execution, news = pair[1], pair[2], pair[3] or {}
    local reservation = reservations.find(id)
    if reservation and reservation.fence == execution then
      reservations.lease(id)
      if news.place and call("EXISTS", rq.key("job", id)) == 1 then
        local heard_ms = digits(now_ms - news.silent_ms)
        redis.pcall("HSET", rq.key("job", id), "lt_place", news.place, "lt_heard", heard_ms)
      end
      if
        not reservation.is_tracked and redis.pcall("HEXISTS", rq.key("job", id), "lt_stop") == 1
      then
        stop[#stop + 1] = execution
      end
    end
  end

  -- It claims no more, and may have had the only alarm.
  local has_stopped = worker.is_draining or request.is_leaving
  if has_stopped and idle.forget(worker.name) then wake_workers() end
  if request.is_leaving then
    workers.remove(worker)
    call("PEXPIRE", KEY.CLAIMED .. worker.name, 60000)
  else
    if workers.save(worker) then welcome(worker) end
    rq.save_worker(worker.name, worker.queues, request.rq_record, policy.lease_ms)
  end
  return {
    stop = stop,
    maintenance = find_maintenance(worker),
    lease_ms = policy.lease_ms,
    deletions = tonumber(call("HGET", KEY.SWEEP, "deletions") or 0),
  }
end)
