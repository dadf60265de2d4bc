-- The workers that are alive, and what each can serve.
-- include admission/policy
-- include jobs/rq

local fleet = {}
do
  local KEY = "lowtide:workers"

  function fleet.save(worker)
    worker.until_ms = now_ms + policy.lease_ms
    call("HSET", KEY, worker.name, cjson.encode(worker))
  end

  function fleet.remove(worker)
    call("HDEL", KEY, worker.name)
    rq.remove_worker(worker.name, worker.queues)
  end

  -- The living and the dead.
  function fleet.read()
    local living, dead = {}, {}
    for _, json in ipairs(call("HVALS", KEY)) do
      local worker = cjson.decode(json)
      table.insert(worker.until_ms > now_ms and living or dead, worker)
    end
    return living, dead
  end
end
