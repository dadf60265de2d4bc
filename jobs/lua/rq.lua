-- All that the scripts know of RQ's storage. Tests check it with RQ's own readers.
-- include admission/calendar
-- include admission/base

local rq = {}
do
  local PREFIX = ARGV[3] .. ":"
  -- How far into a queue we look for an id. One that lies deeper stays as a tombstone.
  local MOST_SEARCHED = "1000"

  -- RQ's Job.fetch raises on a status that it does not know.
  local STATUS_OF = {
    waiting = "queued",
    running = "started",
    tracking = "started",
    succeeded = "finished",
    failed = "failed",
    canceled = "canceled",
    expired = "canceled",
    unknown = "stopped",
  }
  local STATE_OF = {
    started = "running",
    finished = "succeeded",
    failed = "failed",
    stopped = "canceled",
    canceled = "canceled",
  }
  local RESULT_TYPE = { succeeded = 1, failed = 2, retried = 4, out_of_retries = 5 }
  local STOPPED = 3
  -- An unknown job is in no registry, which keeps it from `rq requeue --all`.
  local REGISTRY_OF = {
    succeeded = "finished",
    failed = "failed",
    canceled = "canceled",
    expired = "canceled",
  }

  function rq.key(kind, name) return PREFIX .. kind .. ":" .. name end
  function rq.status_of(state) return STATUS_OF[state] end
  function rq.state_of(status) return STATE_OF[status] or "waiting" end

  -- Writes to a key of one job. If it holds something else, that goes, or else the script would
  -- fail half way and hold up every job behind this one.
  function rq.write_over(command, key, ...)
    local answer = redis.pcall(command, key, ...)
    if type(answer) ~= "table" or not answer.err then return end
    if answer.err:find("WRONGTYPE") then call("DEL", key) end
    call(command, key, ...)
  end

  local now_text
  function rq.now()
    if not now_text then
      local year, month, day = calendar.date(math.floor(now_ms / calendar.DAY_MS))
      local seconds = math.floor(now_ms % calendar.DAY_MS / 1000)
      now_text = string.format(
        "%04d-%02d-%02dT%02d:%02d:%02d.%06dZ",
        year,
        month,
        day,
        seconds / 3600,
        seconds / 60 % 60,
        seconds % 60,
        now_us % 1000000
      )
    end
    return now_text
  end

  local seconds = once(function(ms) return string.format("%.3f", ms / 1000) end)

  function rq.parse_us(text)
    local year, month, day, hour, minute, second = (text or ""):match(
      "^(%d+)-(%d+)-(%d+)T(%d+):(%d+):([%d.]+)Z"
    )
    if not tonumber(second) then return nil end
    local days = calendar.day_number(tonumber(year), tonumber(month), tonumber(day))
    return math.floor((days * 86400 + hour * 3600 + minute * 60) * 1000000 + second * 1000000 + 0.5)
  end

  function rq.add_queue(queue) call("SADD", PREFIX .. "queues", rq.key("queue", queue)) end

  function rq.remove_queue(queue)
    call("SREM", PREFIX .. "queues", rq.key("queue", queue))
    for _, kind in ipairs({ "queue", "finished", "failed", "canceled" }) do
      call("UNLINK", rq.key(kind, queue))
    end
  end

  function rq.length(queue) return call("LLEN", rq.key("queue", queue)) end
  function rq.head(queue) return call("LINDEX", rq.key("queue", queue), "0") end
  function rq.pop(queue) return call("LPOP", rq.key("queue", queue)) end

  function rq.push(queue, id, at_head)
    call(at_head and "LPUSH" or "RPUSH", rq.key("queue", queue), id)
  end

  function rq.position(queue, id)
    return call("LPOS", rq.key("queue", queue), id, "MAXLEN", MOST_SEARCHED)
  end

  function rq.unlist(queue, id)
    if rq.position(queue, id) then call("LREM", rq.key("queue", queue), "1", id) end
  end

  function rq.schedule(queue, id, due_ms)
    call("ZADD", rq.key("scheduled", queue), math.floor(due_ms / 1000), id)
  end

  function rq.unschedule(queue, id)
    call("ZREM", rq.key("scheduled", queue), id)
    call("ZREM", rq.key("deferred", queue), id)
  end

  function rq.has_due(queue)
    return call("ZCOUNT", rq.key("scheduled", queue), 0, math.floor(now_ms / 1000)) > 0
  end

  function rq.has_ready(queue) return call("EXISTS", rq.key("ready", queue)) == 1 end
  function rq.has_dependents(id) return call("EXISTS", rq.key("job", id .. ":dependents")) == 1 end
  function rq.due_at_s(queue, id) return tonumber(call("ZSCORE", rq.key("scheduled", queue), id)) end
  function rq.count_scheduled(queue) return call("ZCARD", rq.key("scheduled", queue)) end

  -- A page of a queue's queued, scheduled and deferred jobs, and whether it is the last.
  function rq.waiting_ids(queue, skipped, count)
    local ids = call("LRANGE", rq.key("queue", queue), -skipped - count, -skipped - 1)
    local is_last = #ids < count
    for _, registry in ipairs({ "scheduled", "deferred" }) do
      local page = call("ZRANGE", rq.key(registry, queue), skipped, skipped + count - 1)
      for _, id in ipairs(page) do
        ids[#ids + 1] = id
      end
      is_last = is_last and #page < count
    end
    return ids, is_last
  end

  -- The scores are infinite so that RQ's reaper, which `rq info` runs, never takes our executions.
  function rq.begin_execution(queue, id, execution, worker)
    local name = id .. ":" .. execution
    call("ZADD", rq.key("wip", queue), "+inf", name)
    rq.write_over("ZADD", rq.key("executions", id), "+inf", execution)
    local at = seconds(now_ms)
    local fields =
      { id = execution, job_id = id, worker_name = worker, created_at = at, last_heartbeat = at }
    call("HSET", rq.key("execution", name), from_map(fields))
    call("SADD", rq.key("worker", worker .. ":executions"), name)
  end

  function rq.end_execution(queue, id, execution, worker)
    local name = id .. ":" .. execution
    call("ZREM", rq.key("wip", queue), name)
    call("DEL", rq.key("executions", id), rq.key("execution", name))
    call("SREM", rq.key("worker", worker .. ":executions"), name)
  end

  -- `encoded` has the return value and the traceback as RQ stores them.
  function rq.add_result(job, kind, encoded)
    local fields =
      { "type", digits(RESULT_TYPE[kind] or STOPPED), "execution_ended_at", seconds(now_ms) }
    for name, value in pairs({
      worker_name = job.worker_name,
      execution_id = job.lt_execution,
      execution_started_at = job.lt_started and seconds(job.lt_started),
      return_value = encoded.return_value,
      exc_string = encoded.exc_string,
    }) do
      add_pair(fields, name, value)
    end
    rq.write_over("XADD", rq.key("results", job.id), "MAXLEN", "10", "*", unpack(fields))
  end

  -- A stock worker on one of our lanes may have added a failure of its own, so match the type.
  function rq.return_value(id)
    for _, entry in ipairs(call("XREVRANGE", rq.key("results", id), "+", "-", "COUNT", 10)) do
      local result = to_map(entry[2])
      if tonumber(result.type) == RESULT_TYPE.succeeded then return result.return_value end
    end
  end

  -- Without `kept_ms`, the job is kept for ever.
  function rq.register(queue, id, state, kept_ms)
    if not REGISTRY_OF[state] then return end
    local score = kept_ms and digits(math.floor((now_ms + kept_ms) / 1000)) or "+inf"
    call("ZADD", rq.key(REGISTRY_OF[state], queue), score, id)
  end

  function rq.unregister(queue, id)
    for _, registry in ipairs({ "finished", "failed", "canceled" }) do
      call("ZREM", rq.key(registry, queue), id)
    end
  end

  -- Drops some entries whose jobs are gone, and says whether any entry is left.
  function rq.trim_registries(queue, registries, most)
    local is_in_use = call("EXISTS", rq.key("wip", queue), rq.key("scheduled", queue)) > 0
    for _, registry in ipairs(registries) do
      local key = rq.key(registry, queue)
      local old = call("ZRANGE", key, 0, math.floor(now_ms / 1000), "BYSCORE", "LIMIT", 0, most)
      if old[1] then call("ZREM", key, unpack(old)) end
      is_in_use = is_in_use or call("EXISTS", key) == 1
    end
    return is_in_use
  end

  function rq.tell_worker(worker, message)
    redis.pcall("PUBLISH", rq.key("pubsub", worker), cjson.encode(message))
  end

  -- `record` has RQ's fields for a worker.
  function rq.save_worker(name, queues, record, kept_ms)
    local key = rq.key("worker", name)
    call("HSETNX", key, "birth", rq.now())
    for field, value in pairs(record) do
      call("HSET", key, field, value)
    end
    call("HSET", key, "last_heartbeat", rq.now(), "queues", table.concat(queues, ","))
    call("PEXPIRE", key, kept_ms)
    call("SADD", PREFIX .. "workers", key)
    for _, queue in ipairs(queues) do
      call("SADD", rq.key("workers", queue), key)
      rq.add_queue(queue) -- `rq info` finds workers through their queues
    end
  end

  function rq.remove_worker(name, queues)
    local key = rq.key("worker", name)
    if call("EXISTS", key) == 1 then
      call("HSET", key, "death", rq.now())
      call("EXPIRE", key, 60)
    end
    call("SREM", PREFIX .. "workers", key)
    for _, queue in ipairs(queues) do
      call("SREM", rq.key("workers", queue), key)
    end
  end
end
