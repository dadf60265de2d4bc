-- Deleting batches, in bounded steps. One is kept for `retention` after its last job has ended.
-- include jobs/records/dropping

local batch_upkeep = {}
do
  local MOST_JOBS = 40
  local UNSETTLED = { "waiting", "running", "tracking", "unknown" }

  local function without(words, word)
    local rest = {}
    for each in (words or ""):gmatch("%S+") do
      rest[#rest + 1] = each ~= word and each or nil
    end
    return rest[1] and table.concat(rest, " ") or false
  end

  -- A job that it had only borrowed is left to its own limits. One of its own goes with it, unless
  -- that is needed, or was retried since the deletion began.
  local function release(job, name)
    local is_own = job.batch == name
    record.set(job, {
      lt_borrowers = without(job.lt_borrowers, name),
      lt_shares = without(job.lt_shares, batches.scope(name)),
    })
    if not is_own then return dropping.look_again({ job.id }) end
    job.batch = nil
    record.set(job, { group_id = false })
    if job.lt_ended and job.state ~= "unknown" then dropping.let_go(job) end
  end

  -- Lets go of some of a batch's jobs, and with the last of them the batch. Returns "busy" if it
  -- may not, "more", or "done".
  function batch_upkeep.delete(name)
    local flags = batches.find(name) or {}
    if
      not flags.is_deleted and (batches.count(name, UNSETTLED) > 0 or batches.is_filling(name))
    then
      return "busy"
    end
    flags.is_deleted = 1
    call("HSET", batches.key(name), "is_deleted", 1)
    -- So that the sweep goes on with it, if whoever asked does not.
    call("ZADD", KEY.BATCHES, 0, name)
    local ids = call("SPOP", batches.members_key(name), MOST_JOBS)
    for _, id in ipairs(ids) do
      local job = record.load(id)
      if job then release(job, name) end
    end
    if #ids == MOST_JOBS then return "more" end
    batches.remove(name)
    return "done"
  end

  -- Returns whether work may be left.
  function batch_upkeep.step()
    local kept_from_ms = now_ms - policy.retention_ms
    local name = call("ZRANGE", KEY.BATCHES, "-inf", kept_from_ms, "BYSCORE", "LIMIT", 0, 1)[1]
    if not name then return false end
    if batch_upkeep.delete(name) == "busy" then call("ZADD", KEY.BATCHES, now_ms, name) end
    return true
  end
end
