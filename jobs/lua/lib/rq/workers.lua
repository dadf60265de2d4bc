-- RQ's records of workers.
-- include jobs/rq/rq

-- `fields` are RQ's, for a worker.
function rq.save_worker(name, queues, fields, kept_ms)
  local key = rq.key("worker", name)
  call("HSETNX", key, "birth", rq.now())
  for field, value in pairs(fields) do
    call("HSET", key, field, value)
  end
  call("HSET", key, "last_heartbeat", rq.now(), "queues", table.concat(queues, ","))
  call("PEXPIRE", key, kept_ms)
  call("SADD", RQ_PREFIX .. ":workers", key)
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
  call("SREM", RQ_PREFIX .. ":workers", key)
  for _, queue in ipairs(queues) do
    call("SREM", rq.key("workers", queue), key)
  end
end
