#!lua flags=allow-oom
-- Take tokens away and grant others, in one step.
-- Request  remove, their ids; put, grants by id; by and changes, for the audit log; and from `apply`,
--          file_ids, those of all the file's tokens as JSON
-- replica awaited
-- include admission/audit
-- include service/api_tokens

return reply(function()
  for _, id in ipairs(request.remove) do
    api_tokens.remove(id)
  end
  for id in pairs(request.put) do
    api_tokens.remove(id)
  end
  for id, grant in pairs(request.put) do
    api_tokens.put(id, grant)
  end
  if request.file_ids then call("SET", KEY.FILE_TOKENS, request.file_ids) end
  if request.changes then audit("apply", "tokens", request.by, request.changes) end
  return true
end)
