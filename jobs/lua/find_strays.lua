#!lua flags=allow-oom
-- One step of looking for jobs and calls that nothing would ever move on. Each is judged, and
-- mended, within one step, so workers may carry on. It writes only to repair.
--
-- Request  part; cursor, from the step before; most, the records to read; repair and by
-- Reply    cursor, "0" at the end; strays: {what is wrong, id} for each
-- include jobs/running/executions
-- include jobs/records/recounting

local function has(set, member) return call("ZSCORE", set, member) end

-- Each takes a record, and returns what is wrong with it and a function that mends that.
local function check_reservation(id, json)
  local function drop() reservations.delete(id) end
  local reservation = true_counts.decode(json, "demand")
  if not reservation then return "damaged_reservation", drop end
  local lane = record.lane(reservation.lane)
  local is_between_polls = reservation.is_tracked and not reservation.fence
  if not has(is_between_polls and polls.key(lane.provider) or KEY.LEASES, id) then
    local state = redis.pcall("HGET", rq.key("job", id), "lt_state")
    if type(state) == "string" and state ~= "running" and state ~= "tracking" then
      return "stale_reservation", drop
    elseif is_between_polls then
      return "no_poll", function() polls.schedule(lane.provider, id, now_ms) end
    end
    return "no_lease", function() reservations.lease(id) end
  end

  local gone = {}
  for call_id in pairs(reservation.calls or {}) do
    if call("HEXISTS", KEY.CALLS, call_id) == 0 then gone[#gone + 1] = call_id end
  end
  local function forget_calls()
    for _, call_id in ipairs(gone) do
      reservation.calls[call_id] = nil
    end
    reserving.renew(reservation)
    reservations.save(id, reservation)
    polls.hasten(lane.provider, id)
  end
  if gone[1] then return "missing_call", forget_calls end
end

local function check_batched_call(paid)
  local name = paid.provider_batch
  local is_listed = call("SISMEMBER", KEY.BATCHED_CALLS .. name, paid.id) == 1
  if is_listed and call("HEXISTS", provider_batches.key(name), "provider") == 1 then
    if has(KEY.PROVIDER_BATCHES, name) then return end
    return "unscheduled_batch", function() call("ZADD", KEY.PROVIDER_BATCHES, now_ms, name) end
  end
  local function give_up()
    call("SREM", KEY.BATCHED_CALLS .. name, paid.id)
    local reservation = calls.finish(paid, { is_lost = true })
    if not reservation then return end
    reservations.save(paid.job, reservation)
    polls.hasten(paid.provider, paid.job)
  end
  return "call_without_batch", give_up
end

local function check_call(id, json)
  local paid = true_counts.decode(json, "grant")
  if not paid then
    return "damaged_call", function() call("HDEL", KEY.CALLS, id) end
  end
  if paid.provider_batch then return check_batched_call(paid) end
  if has(KEY.CALL_LEASES, id) then return end
  local holder = paid.job and true_counts.decode(call("HGET", KEY.RESERVATIONS, paid.job), "calls")
  if holder and holder.calls[id] then return end
  -- If its end is not reported within the lease, it is charged as any lost call.
  return "call_without_lease",
    function() call("ZADD", KEY.CALL_LEASES, now_ms + policy.lease_ms, id) end
end

-- The calls come first, so none that it lists is left.
local function check_provider_batch(name)
  if call("HEXISTS", provider_batches.key(name), "provider") == 1 then return end
  local function drop()
    call("UNLINK", provider_batches.key(name), KEY.BATCHED_CALLS .. name, KEY.UNSENT_CALLS .. name)
    call("ZREM", KEY.PROVIDER_BATCHES, name)
  end
  return "damaged_batch", drop
end

local function check_call_lease(id)
  if call("HEXISTS", KEY.CALLS, id) == 1 then return end
  return "lease_without_call", function() call("ZREM", KEY.CALL_LEASES, id) end
end

local function unlist(index, id)
  return "wrongly_listed", function() call("ZREM", index, id) end
end

local function check_under_way(state)
  return function(id)
    if call("HEXISTS", KEY.RESERVATIONS, id) == 1 then return end
    local job = record.load(id)
    if not job or job.state ~= state then return unlist(record.index(state), id) end
    local function give_up()
      local execution = job.lt_execution or ""
      rq.end_execution(job.lane.name, id, execution, job.worker_name or "")
      -- Its worker may still be at it, and then has the last word.
      local payer = charges.payer(job.lane, job.lt_handler, budget.today())
      executions.leave_open(job, execution, { payer = payer, tokens = 0 })
      record.set(job, { lt_lost = execution })
      ending.finish(job, "unknown", { error = "its reservation in Redis was lost" })
    end
    return "no_reservation", give_up
  end
end

local function check_deferred(id)
  local is_linking = call("HEXISTS", KEY.CHORES, "link " .. id) == 1
  if is_linking or call("EXISTS", KEY.AWAITED .. id) == 1 then return end
  return "awaits_nothing", function() chores.add("link", id) end
end

local function check_waiting(id)
  if redis.pcall("HEXISTS", rq.key("job", id), "lt_deferred") == 1 then
    return check_deferred(id)
  end
  local found = redis.pcall("HMGET", rq.key("job", id), "origin", "lt_state", "lt_due")
  local lane, state, due_ms = unpack(found)
  if not lane then return end -- A claim gives a job whose record is gone its receipt.
  if state and state ~= "waiting" then return unlist(record.index("waiting"), id) end
  local entry = id .. " " .. lane
  if due_ms and has(KEY.DELAYED, entry) then return end
  if not due_ms and (has(KEY.LANE .. lane, id) or lines.has(entry)) then return end
  local function enter_again()
    local job = record.load_or_replace(id, lane, "waiting")
    waiting.leave(job)
    waiting.enter(job, {}, true, job.lt_due)
  end
  return "in_no_lane", enter_again
end

local function check_lane(name)
  local lane = record.lane(name)
  if not lanes.head(lane) or lines.has(name) then return end
  local function stand_again()
    lines.put(name, places.of(name))
    lanes.review(lane)
  end
  return "in_no_line", stand_again
end

local function check_needs_person(id)
  if redis.pcall("HEXISTS", rq.key("job", id), "lt_needs_person") == 1 then return end
  return unlist(KEY.NEEDS_PERSON, id)
end

local function check_size(id)
  if id == sizes.TOTAL then return end
  for _, state in ipairs({ "succeeded", "failed", "canceled", "expired", "unknown" }) do
    if has(record.index(state), id) then return end
  end
  return "wrongly_listed", function() sizes.forget(id) end
end

local PARTS = {
  reservations = { "HSCAN", KEY.RESERVATIONS, check_reservation },
  calls = { "HSCAN", KEY.CALLS, check_call },
  call_leases = { "ZSCAN", KEY.CALL_LEASES, check_call_lease },
  provider_batches = { "ZSCAN", KEY.PROVIDER_BATCHES, check_provider_batch },
  running = { "ZSCAN", record.index("running"), check_under_way("running") },
  tracking = { "ZSCAN", record.index("tracking"), check_under_way("tracking") },
  waiting = { "ZSCAN", record.index("waiting"), check_waiting },
  lanes = { "ZSCAN", KEY.LANES, check_lane },
  needs_person = { "ZSCAN", KEY.NEEDS_PERSON, check_needs_person },
  sizes = { "HSCAN", KEY.SIZES, check_size },
}

return reply(function()
  local scan, key, check = unpack(PARTS[request.part])
  local cursor, flat = unpack(call(scan, key, request.cursor, "COUNT", request.most))
  local strays = {}
  for i = 1, #flat, 2 do
    local fault, mend = check(flat[i], flat[i + 1])
    if fault then strays[#strays + 1] = { fault, flat[i] } end
    if fault and request.repair then
      mend()
      audit("repair", "global", request.by, flat[i] .. ": " .. fault:gsub("_", " "))
      wake_workers()
    end
  end
  return { cursor = cursor, strays = strays }
end)
