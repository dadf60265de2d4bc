-- Jobs that wait for the one host that has their session.
-- include jobs/running/ending
-- include jobs/running/workers

local hosts = {}
do
  -- Counted in checks and not by the clock, so that a fleet that was off has lost no time.
  local MOST_MISSED = 24

  local living = once(function()
    local found = {}
    for _, worker in ipairs((workers.read())) do
      found[worker.sessions_at or ""] = true
    end
    return found
  end)

  function hosts.check(blockers, job)
    if not job.lt_resumes or living("all")[job.lt_host] then return end
    local hours_left = MOST_MISSED - (tonumber(job.lt_host_missed) or 0)
    table.insert(
      blockers,
      { code = "host", host = job.lt_host, hours_left = hours_left, needs_person = true }
    )
  end

  -- Returns how many jobs it looked at.
  function hosts.give_up_on_absent(most)
    local ids = sessions.due(most)
    for _, id in ipairs(ids) do
      local job = record.load(id)
      sessions.unwatch(id)
      if job and job.lt_resumes and not job.lt_ended then
        local is_away = job.state == "waiting" and not living("all")[job.lt_host]
        local missed = is_away and (tonumber(job.lt_host_missed) or 0) + 1
        record.set(job, { lt_host_missed = missed })
        if missed and missed >= MOST_MISSED then
          local error = "its session is on host "
            .. job.lt_host
            .. ", which has stayed away for a day"
          ending.finish_waiting(job, "failed", error, true)
        else
          sessions.watch(id)
        end
      end
    end
    return #ids
  end
end
