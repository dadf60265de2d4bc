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
  local SECONDS = per_run(function(ms)
    local text = DIGITS[ms]
    return text:sub(1, -4) .. "." .. text:sub(-3)
  end)
  local executions_of = cached(
    function(worker) return rq.key("worker", worker .. ":executions") end
  )
  local EXECUTIONS, EXECUTION, RESULTS =
    rq.key("executions", ""), rq.key("execution", ""), rq.key("results", "")

  -- The scores are infinite so that RQ's reaper, which `rq info` runs, never takes our executions.
  function rq.begin_execution(queue, id, execution, worker)
    local name, at = id .. ":" .. execution, SECONDS[now_ms]
    gathered.write("ZADD", rq.keys[queue].wip, "+inf", name)
    rq.write_over("ZADD", EXECUTIONS .. id, "+inf", execution)
    -- stylua: ignore
    call("HSET", EXECUTION .. name, "id", execution, "job_id", id, "worker_name", worker,
      "created_at", at, "last_heartbeat", at)
    gathered.write("SADD", executions_of[worker], name)
  end

  function rq.end_execution(queue, id, execution, worker)
    local name = id .. ":" .. execution
    gathered.write("ZREM", rq.keys[queue].wip, name)
    call("DEL", EXECUTIONS .. id, EXECUTION .. name)
    gathered.write("SREM", executions_of[worker], name)
  end

  -- Those of these fields that have a value, each before it.
  local function present(field, value, ...)
    if not field then return end
    if not value then return present(...) end
    return field, value, present(...)
  end

  -- `encoded` has the return value and the traceback as RQ stores them.
  function rq.add_result(job, kind, encoded)
    local key = RESULTS .. job.id
    -- stylua: ignore
    rq.write_over("XADD", key, "MAXLEN", "10", "*",
      "type", DIGITS[RESULT_TYPE[kind] or STOPPED], "execution_ended_at", SECONDS[now_ms],
      present(
        "exc_string", not IS_RETURNED[kind] and encoded.exc_string,
        "return_value", encoded.return_value,
        "worker_name", job.worker_name,
        "execution_id", job.lt_execution,
        "execution_started_at", job.lt_started and SECONDS[job.lt_started]))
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
    local score = kept_ms and DIGITS[math.floor((now_ms + kept_ms) / 1000)] or "+inf"
    gathered.write("ZADD", rq.keys[queue][REGISTRY_OF[state]], score, id)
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
