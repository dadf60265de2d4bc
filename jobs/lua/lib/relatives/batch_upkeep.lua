-- Deleting batches, in bounded steps. One is kept for `retention` after its last job has ended.
-- include jobs/running/ending

local batch_upkeep = {}
on_first_use(batch_upkeep, function()
  local MOST_JOBS = 40
  local UNSETTLED = { "waiting", "running", "tracking", "unknown" }

  local function delete_job(job)
    if not job.lt_ended or job.state == "unknown" or branches.awaits_person(job) then
      -- Its work waits for a person, or it was retried since the deletion began. It goes on alone.
      return record.set(job, { group_id = false })
    end
    call("ZREM", record.index(job.state), job.id)
    ending.delete(job)
    if job.lt_key then
      call("PEXPIRE", KEY.IDEMPOTENCY .. job.lt_key, digits(record.KEY_RETENTION_MS))
    end
  end

  -- Deletes some of a named batch's jobs, and with the last of them the batch. Returns "busy" if
  -- it may not, "more", or "done".
  function batch_upkeep.delete(name)
    local flags = batches.find(name)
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
      if job and job.batch == name then delete_job(job) end
    end
    if #ids == MOST_JOBS then return "more" end
    batches.remove(name)
    return "done"
  end

  -- The jobs of a batch without a name expire by themselves.
  local function forget(name)
    local ids = call("SRANDMEMBER", batches.members_key(name), 5 * MOST_JOBS)
    for _, id in ipairs(ids) do
      if call("EXISTS", rq.key("job", id)) == 1 then return "busy" end
      call("SREM", batches.members_key(name), id)
    end
    if not ids[1] then batches.remove(name) end
  end

  -- Returns whether work may be left.
  function batch_upkeep.step()
    local kept_from_ms = now_ms - record.RETENTION_MS
    local name = call("ZRANGE", KEY.BATCHES, "-inf", kept_from_ms, "BYSCORE", "LIMIT", 0, 1)[1]
    if not name then return false end
    local step = (batches.find(name) or {}).is_named and batch_upkeep.delete or forget
    if step(name) == "busy" then call("ZADD", KEY.BATCHES, now_ms, name) end
    return true
  end
end)
