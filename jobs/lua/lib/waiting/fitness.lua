-- Jobs that one worker cannot run, and leaves to the others.
--
-- A worker names what it cannot run, in its claims and its heartbeat: "PROVIDER" for all the jobs
-- of a provider, or "PROVIDER:HANDLER" for those of one handler. Whether it can import a function,
-- and call it with a job's arguments, it learns only by trying. So a job lists the workers that
-- could not in `lt_tried`.
-- include jobs/running/workers

local fitness = {}
do
  local living = once(function() return (workers.read()) end)

  function fitness.key(provider, handler) return provider .. ":" .. (handler or "") end

  function fitness.can_run(worker, provider, handler)
    local is_assigned = not worker.providers
    for _, name in ipairs(worker.providers or {}) do
      is_assigned = is_assigned or name == provider
    end
    local lack = worker.unable[provider] or worker.unable[fitness.key(provider, handler)]
    return is_assigned and not worker.is_draining and not lack
  end

  -- Whether workers are alive, and none of them can run the handler; on that `host`, if given.
  function fitness.is_unserved(provider, handler, host)
    for _, worker in ipairs(living("all")) do
      local is_there = not host or worker.sessions_at == host
      if is_there and fitness.can_run(worker, provider, handler) then return false end
    end
    return living("all")[1] ~= nil
  end

  -- Whether a worker other than this one serves the provider.
  function fitness.has_other(provider, name)
    for _, worker in ipairs(living("all")) do
      if worker.name ~= name and fitness.can_run(worker, provider) then return true end
    end
    return false
  end

  local function mark_of(name) return redis.sha1hex(name):sub(1, 8) .. " " end
  local function has_tried(job, name) return (job.lt_tried or ""):find(mark_of(name), 1, true) end

  -- Whether a worker other than this one is yet to try the job.
  function fitness.has_untried(job, name)
    for _, worker in ipairs(living("all")) do
      if worker.name ~= name and not has_tried(job, worker.name) then
        if fitness.can_run(worker, job.lane.provider, job.lt_handler) then return true end
      end
    end
    return false
  end

  -- The value of `lt_tried` once this worker has failed to import the job's function.
  function fitness.tried_by(job, name) return (job.lt_tried or "") .. mark_of(name) end

  -- What the job should wait under if this worker must leave it; nil if it may take it.
  function fitness.lack(job, name, unable)
    local key = job.lt_handler and fitness.key(job.lane.provider, job.lt_handler)
    if key and unable[key] then return key end
    if job.lt_tried and has_tried(job, name) and fitness.has_untried(job, name) then
      return "import:" .. mark_of(name):sub(1, 8)
    end
  end
end
