#!lua flags=allow-oom
-- Renew a worker's leases and its record, or remove the record when it leaves.
-- Request  worker, rq_record, executions: {job id, execution id}, is_leaving
-- Reply    stop, the executions that should end; chores for RQ's own code; lease_ms
-- include jobs/executions
-- include jobs/fleet

local function find_chores(worker)
  local chores = { owed = call("SRANDMEMBER", ending.AFTERCARE, 50), due = {}, ready = {} }
  for _, provider in ipairs(worker.queues) do
    if worker.providers or lanes.has_stock(provider) then
      if rq.has_due(provider) then table.insert(chores.due, provider) end
      if rq.has_ready(provider) then table.insert(chores.ready, provider) end
    end
  end
  return chores
end

return reply(function()
  local worker, stop = request.worker, {}
  for _, pair in ipairs(request.executions) do
    local id, execution = pair[1], pair[2]
    local holding = executions.find(id)
    if holding and holding.fence == execution then
      executions.lease(id)
      if not holding.is_tracked and redis.pcall("HEXISTS", rq.key("job", id), "lt_stop") == 1 then
        stop[#stop + 1] = execution
      end
    end
  end

  if request.is_leaving then
    fleet.remove(worker)
    call("PEXPIRE", "lowtide:claimed:" .. worker.name, 60000)
  else
    fleet.save(worker)
    rq.save_worker(worker.name, worker.queues, request.rq_record, policy.lease_ms)
  end
  return { stop = stop, chores = find_chores(worker), lease_ms = policy.lease_ms }
end)
