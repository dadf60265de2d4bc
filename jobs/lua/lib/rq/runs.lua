-- RQ's records of a job's runs: its executions, its results, and the registries of ended jobs.
-- include jobs/rq/rq
-- include store/gathered

do
  local RESULT_TYPE = { succeeded = 1, failed = 2, retried = 4, out_of_retries = 5 }
  local STOPPED = 3
  local IS_RETURNED = { retried = true, out_of_retries = true } -- a Retry, so nothing was raised
  -- An unknown job is in no registry, which keeps it from `rq requeue --all`.
  local REGISTRY_OF = {
    succeeded = "finished",
    failed = "failed",
    canceled = "canceled",
    expired = "canceled",
  }
  local seconds = once(function(ms) return string.format("%.3f", ms / 1000) end)

  -- The scores are infinite so that RQ's reaper, which `rq info` runs, never takes our executions.
  function rq.begin_execution(queue, id, execution, worker)
    local name = id .. ":" .. execution
    gathered.write("ZADD", rq.key("wip", queue), "+inf", name)
    rq.write_over("ZADD", rq.key("executions", id), "+inf", execution)
    local at = seconds(now_ms)
    -- stylua: ignore
    call("HSET", rq.key("execution", name), "id", execution, "job_id", id, "worker_name", worker,
      "created_at", at, "last_heartbeat", at)
    gathered.write("SADD", rq.key("worker", worker .. ":executions"), name)
  end

  function rq.end_execution(queue, id, execution, worker)
    local name = id .. ":" .. execution
    gathered.write("ZREM", rq.key("wip", queue), name)
    call("DEL", rq.key("executions", id), rq.key("execution", name))
    gathered.write("SREM", rq.key("worker", worker .. ":executions"), name)
  end

  -- `encoded` has the return value and the traceback as RQ stores them.
  function rq.add_result(job, kind, encoded)
    local key = rq.key("results", job.id)
    local fields =
      { "type", digits(RESULT_TYPE[kind] or STOPPED), "execution_ended_at", seconds(now_ms) }
    for name, value in pairs({
      worker_name = job.worker_name,
      execution_id = job.lt_execution,
      execution_started_at = job.lt_started and seconds(job.lt_started),
      return_value = encoded.return_value,
      exc_string = not IS_RETURNED[kind] and encoded.exc_string or nil,
    }) do
      add_pair(fields, name, value)
    end
    rq.write_over("XADD", key, "MAXLEN", "10", "*", unpack(fields))
    if #(encoded.return_value or "") < 4096 then rq.shrink(key) end
  end

  -- A stock worker on one of our lanes may have added a failure of its own, so match the type.
  function rq.return_value(id)
    for _, entry in ipairs(call("XREVRANGE", rq.key("results", id), "+", "-", "COUNT", 10)) do
      local result = to_map(entry[2])
      if tonumber(result.type) == RESULT_TYPE.succeeded then return result.return_value end
    end
  end

  -- What the job returned at its latest end, even if that was no success.
  function rq.last_returned(id)
    local entry = call("XREVRANGE", rq.key("results", id), "+", "-", "COUNT", 1)[1]
    return entry and to_map(entry[2]).return_value
  end

  -- Without `kept_ms`, the job is kept for ever.
  function rq.register(queue, id, state, kept_ms)
    if not REGISTRY_OF[state] then return end
    local score = kept_ms and digits(math.floor((now_ms + kept_ms) / 1000)) or "+inf"
    gathered.write("ZADD", rq.key(REGISTRY_OF[state], queue), score, id)
  end

  function rq.unregister(queue, id)
    for _, registry in ipairs({ "finished", "failed", "canceled" }) do
      gathered.write("ZREM", rq.key(registry, queue), id)
    end
  end

  -- Drops some entries whose jobs are gone, and says whether any entry is left.
  function rq.trim_registries(queue, registries, most)
    local is_in_use = call(
      "EXISTS",
      rq.key("wip", queue),
      rq.key("scheduled", queue),
      rq.key("deferred", queue)
    ) > 0
    for _, registry in ipairs(registries) do
      local key = rq.key(registry, queue)
      local old = call("ZRANGE", key, 0, math.floor(now_ms / 1000), "BYSCORE", "LIMIT", 0, most)
      if old[1] then call("ZREM", key, unpack(old)) end
      is_in_use = is_in_use or call("EXISTS", key) == 1
    end
    return is_in_use
  end
end
