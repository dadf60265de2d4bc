-- RQ's storage: its keys, statuses and queues. Tests check it with RQ's own readers.
-- include store/calendar
-- include store/base

local rq = {}
do
  local PREFIX = RQ_PREFIX .. ":"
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

  local prefix_of = cached(function(kind) return PREFIX .. kind .. ":" end)
  function rq.key(kind, name) return prefix_of[kind] .. name end

  -- The same, for the names that many jobs share: rq.keys[queue].wip
  rq.keys = cached(function(name)
    return setmetatable({}, {
      __index = function(keys, kind)
        keys[kind] = rq.key(kind, name)
        return keys[kind]
      end,
    })
  end)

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

  -- Redis leaves a new stream 4 kB of room to grow, and a string as much again as it holds. A copy
  -- has none.
  function rq.shrink(key)
    if redis.pcall("COPY", key, KEY.SCRATCH, "REPLACE") == 1 then
      call("RENAME", KEY.SCRATCH, key)
    end
  end

  local date_of = cached(
    function(day) return string.format("%04d-%02d-%02dT", calendar.date(day)) end
  )
  local text_of = per_run(function(at_us)
    local seconds = math.floor(at_us / 1000000)
    local hour, minute, second = seconds / 3600 % 24, seconds / 60 % 60, seconds % 60
    local time = string.format("%02d:%02d:%02d.%06dZ", hour, minute, second, at_us % 1000000)
    return date_of[math.floor(seconds / 86400)] .. time
  end)

  function rq.now() return text_of[now_us] end

  function rq.head(queue) return call("LINDEX", rq.keys[queue].queue, "0") end
  function rq.pop(queue) return call("LPOP", rq.keys[queue].queue) end

  function rq.push(queue, id, at_head)
    call(at_head and "LPUSH" or "RPUSH", rq.keys[queue].queue, id)
  end

  -- The job is nearly always the first.
  function rq.unlist(queue, id)
    local first = rq.pop(queue)
    if not first or first == id then return end
    rq.push(queue, first, true)
    if rq.position(queue, id) then call("LREM", rq.keys[queue].queue, "1", id) end
  end

  function rq.has_dependents(id) return call("EXISTS", prefix_of.job .. id .. ":dependents") == 1 end

  function rq.add_dependency(id, other) call("SADD", rq.dependencies_key(id), other) end

  function rq.count_scheduled(queue) return call("ZCARD", rq.key("scheduled", queue)) end

  function rq.parse_us(text)
    local year, month, day, hour, minute, second = (text or ""):match(
      "^(%d+)-(%d+)-(%d+)T(%d+):(%d+):([%d.]+)Z"
    )
    if not tonumber(second) then return nil end
    local days = calendar.day_number(tonumber(year), tonumber(month), tonumber(day))
    return math.floor((days * 86400 + hour * 3600 + minute * 60) * 1000000 + second * 1000000 + 0.5)
  end

  function rq.add_queue(queue) call("SADD", PREFIX .. "queues", rq.keys[queue].queue) end

  function rq.remove_queue(queue)
    call("SREM", PREFIX .. "queues", rq.keys[queue].queue)
    for _, kind in ipairs({ "queue", "finished", "failed", "canceled" }) do
      call("UNLINK", rq.key(kind, queue))
    end
  end

  function rq.length(queue) return call("LLEN", rq.keys[queue].queue) end

  function rq.position(queue, id)
    return call("LPOS", rq.keys[queue].queue, id, "MAXLEN", MOST_SEARCHED)
  end

  -- It searches the whole queue, so it is for rare cases.
  function rq.is_listed(queue, id) return call("LPOS", rq.keys[queue].queue, id, "RANK", -1) end

  function rq.schedule(queue, id, due_ms)
    call("ZADD", rq.key("scheduled", queue), math.floor(due_ms / 1000), id)
  end

  function rq.unschedule(queue, id)
    call("ZREM", rq.key("scheduled", queue), id)
    call("ZREM", rq.key("deferred", queue), id)
  end

  -- Older versions of RQ fail a deferred job whose score has passed.
  function rq.defer(queue, id) call("ZADD", rq.key("deferred", queue), "+inf", id) end

  function rq.dependencies_key(id) return rq.key("job", ":" .. id .. ":dependencies") end

  function rq.has_due(queue)
    return call("ZCOUNT", rq.key("scheduled", queue), 0, math.floor(now_ms / 1000)) > 0
  end

  function rq.has_ready(queue) return call("EXISTS", rq.key("ready", queue)) == 1 end

  function rq.due_at_s(queue, id) return tonumber(call("ZSCORE", rq.key("scheduled", queue), id)) end

  -- A page of a queue's queued, scheduled and deferred jobs, and whether it is the last.
  function rq.waiting_ids(queue, skipped, count)
    local ids = call("LRANGE", rq.keys[queue].queue, -skipped - count, -skipped - 1)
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

  function rq.tell_worker(worker, message)
    redis.pcall("PUBLISH", rq.key("pubsub", worker), cjson.encode(message))
  end
end
