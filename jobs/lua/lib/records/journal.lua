-- The answers that a job has paid for. jobs/meter/journal.py makes and reads them.
-- Only a job with `lt_calls` can have any, or one whose damaged record has lost that.
-- include jobs/records/record

local journal = {}
do
  local SIZE, ASIDE = "bytes", "aside"

  -- `answer` is its name and its text.
  function journal.keep(id, answer)
    local key, name, text = KEY.JOURNAL .. id, unpack(answer)
    if call("HSETNX", key, name, text) == 1 then call("HINCRBY", key, SIZE, #text) end
  end

  local function has_asked_before(asked_ms, mark) return (asked_ms or 0) <= (tonumber(mark) or -1) end

  -- For a call that has outlasted its execution. The job may be gone, or need it no more. What has
  -- befallen its other answers since the call was admitted, at `asked_ms`, befalls this one too.
  function journal.keep_late(job, answer, asked_ms)
    if not job or job.state == "succeeded" then return end
    if has_asked_before(asked_ms, job.lt_anew_ms) then return end
    journal.keep(job.id, answer)
    if has_asked_before(asked_ms, job.lt_aside_ms) then
      local key = KEY.JOURNAL .. job.id
      call("HSET", key, ASIDE, (call("HGET", key, ASIDE) or "") .. "\n" .. answer[1])
    end
  end

  function journal.size(job) return tonumber(call("HGET", KEY.JOURNAL .. job.id, SIZE)) or 0 end

  -- For a job that will ask other things, or ask elsewhere. Its answers can still be replayed, but
  -- leaving them unused does not show that it asks differently in every run.
  function journal.set_aside(job)
    if not job.lt_execution then return end
    record.set(job, { lt_aside_ms = now_ms })
    local key = KEY.JOURNAL .. job.id
    local names = job.lt_calls and call("HKEYS", key) or {}
    if names[1] then call("HSET", key, ASIDE, table.concat(names, "\n")) end
  end

  function journal.forget(job) call("UNLINK", KEY.JOURNAL .. job.id) end

  -- For a job that goes on, and is to ask anew even if it asks the same.
  function journal.begin_anew(job)
    journal.forget(job)
    record.set(job, { lt_anew_ms = now_ms })
  end

  -- `use` is what an execution made of it: replayed, saved, and perhaps an answer that is `doubted`.
  function journal.settle(job, use)
    if use.replayed > 0 then
      record.set(job, {
        lt_replayed = (job.lt_replayed or 0) + use.replayed,
        lt_replay_saved = (job.lt_replay_saved or 0) + use.saved,
      })
    end
    local key = KEY.JOURNAL .. job.id
    local size = use.doubted and call("HSTRLEN", key, use.doubted) or 0
    if size == 0 then return end
    call("HDEL", key, use.doubted)
    if call("HINCRBY", key, SIZE, -size) <= 0 then journal.forget(job) end
  end
end
