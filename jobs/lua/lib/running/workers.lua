-- The workers that are alive, and what each can serve.
-- include admission/hold
-- include admission/policy
-- include jobs/rq/workers
-- include jobs/waiting/idle

local workers = {}
do
  -- Of the hold on a worker whose key the provider has refused.
  function workers.scope(name, provider) return "worker:" .. provider .. ":" .. name end

  -- Returns whether the worker is new.
  function workers.save(worker)
    worker.until_ms = now_ms + policy.lease_ms
    return call("HSET", KEY.WORKERS, worker.name, cjson.encode(worker)) == 1
  end

  function workers.remove(worker)
    call("HDEL", KEY.WORKERS, worker.name)
    for _, provider in ipairs(worker.queues) do
      hold.lift(workers.scope(worker.name, provider), "lowtide")
    end
    idle.forget(worker.name)
    rq.remove_worker(worker.name, worker.queues)
  end

  -- The living and the dead.
  function workers.read()
    local living, dead, has_holds = {}, {}, call("EXISTS", KEY.HOLDS) == 1
    for _, json in ipairs(call("HVALS", KEY.WORKERS)) do
      local worker = cjson.decode(json)
      for _, provider in ipairs(has_holds and worker.queues or {}) do
        if hold.find(workers.scope(worker.name, provider)) then
          worker.unable[provider] = "the provider refuses the key of worker " .. worker.name
        end
      end
      table.insert(worker.until_ms > now_ms and living or dead, worker)
    end
    return living, dead
  end
end
