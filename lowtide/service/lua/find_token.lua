#!lua flags=no-writes
-- Look a token up.
-- Request  digest; id, under which the asking host's settings have that token, if they do
-- Reply    grant, as it is stored; is_applied, whether `apply` has ever published the file's tokens
-- include store/base

return reply(function()
  local id = call("HGET", KEY.TOKEN_IDS, request.digest) or request.id
  return {
    grant = id and call("HGET", KEY.TOKENS, id) or nil,
    is_applied = call("EXISTS", KEY.FILE_TOKENS) == 1,
  }
end)
