-- The memory that ended jobs take: kept small, and counted for `max_ended_bytes`.
-- include jobs/records/journal
-- include jobs/records/record

local sizes = {
  -- Roughly what any ended job takes, with its events and its places in the indexes.
  PLAIN_BYTES = 2500,
  TOTAL = " total", -- no job's id has a space
}
do
  local LEAST_COUNTED = 1000

  -- A log that only repeats the job's result gives way to the `folded` form that points into it.
  local function fold_log(job, folded)
    local key = KEY.LOG .. job.id
    local earlier = folded.offset > 0 and redis.pcall("GETRANGE", key, 0, folded.offset - 1) or ""
    if type(earlier) ~= "string" then return end
    call("SET", key, earlier .. folded.parts)
    record.set(job, { lt_folded = #earlier })
  end

  -- For a job that has just ended. RQ's own settings say how long a stock job is kept.
  function sizes.settle(job, outcome)
    local is_ours = not job.lane.is_stock
    if outcome.folded_log and is_ours then fold_log(job, outcome.folded_log) end
    local size = tonumber(redis.pcall("STRLEN", KEY.LOG .. job.id)) or 0
    local has_large_log = size > LEAST_COUNTED and not job.lt_folded
    if has_large_log then rq.shrink(KEY.LOG .. job.id) end
    size = size + #(job.data or "") + #(job.lt_history or "")
    size = size + #(outcome.return_value or "") + #(outcome.exc_string or "")
    if job.lt_calls and job.state ~= "succeeded" then size = size + journal.size(job) end
    if size < LEAST_COUNTED or not is_ours then return end
    sizes.forget(job.id)
    call("HSET", KEY.SIZES, job.id, size)
    counts.add(KEY.SIZES, sizes.TOTAL, size)
    if has_large_log then call("ZADD", KEY.LARGE_LOGS, digits(now_us), job.id) end
  end

  function sizes.replace_log(id, text)
    local size = tonumber(call("HGET", KEY.SIZES, id)) or 0
    local freed = math.min(size, tonumber(redis.pcall("STRLEN", KEY.LOG .. id)) or 0)
    call("SET", KEY.LOG .. id, text)
    call("HSET", KEY.SIZES, id, size - freed + #text)
    counts.add(KEY.SIZES, sizes.TOTAL, #text - freed)
  end

  function sizes.forget(id)
    local size = tonumber(call("HGET", KEY.SIZES, id))
    if not size then return end
    call("HDEL", KEY.SIZES, id)
    call("ZREM", KEY.LARGE_LOGS, id)
    counts.add(KEY.SIZES, sizes.TOTAL, -size)
  end
end
