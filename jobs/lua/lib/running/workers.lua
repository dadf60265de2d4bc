-- The workers that are alive, and what each can serve.
-- include admission/policy
-- include jobs/rq/workers
-- include jobs/waiting/idle

local workers = {}
on_first_use(workers, function()
  function workers.save(worker)
    worker.until_ms = now_ms + policy.lease_ms
    call("HSET", KEY.WORKERS, worker.name, cjson.encode(worker))
  end

  function workers.remove(worker)
    call("HDEL", KEY.WORKERS, worker.name)
    idle.forget(worker.name)
    rq.remove_worker(worker.name, worker.queues)
  end

  -- The living and the dead.
  function workers.read()
    local living, dead = {}, {}
    for _, json in ipairs(call("HVALS", KEY.WORKERS)) do
      local worker = cjson.decode(json)
      table.insert(worker.until_ms > now_ms and living or dead, worker)
    end
    return living, dead
  end
end)
