#!lua
-- Store pieces of output. Each is written at its own offset, so sending it twice is harmless,
-- and only while its execution is the job's latest and its log has not been folded.
-- Request  pieces: job, execution, offset; their bytes follow as raw values
-- include jobs/rq/rq

return reply(function()
  for i, piece in ipairs(request.pieces) do
    local job_key, log_key = rq.key("job", piece.job), KEY.LOG .. piece.job
    local reservation = cjson.decode(call("HGET", KEY.RESERVATIONS, piece.job) or "{}")
    local known = reservation.fence and { reservation.fence }
      or redis.pcall("HMGET", job_key, "lt_execution", "lt_folded")
    if known[1] == piece.execution and not known[2] then
      if piece.offset == 0 then call("DEL", log_key) end
      rq.write_over("SETRANGE", log_key, piece.offset, ARGV[3 + i])
      local ttl_ms = call("PTTL", job_key)
      if ttl_ms > 0 then call("PEXPIRE", log_key, ttl_ms) end
    end
  end
  return true
end)
