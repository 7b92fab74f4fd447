# A scripted channel server. It sends the file `frames`, and appends the host's frames to the file `received`.
cd "$1" || exit
echo "$$ ${SLUICE_CHANNEL:-unset}" >>starts
[ -e early_frames ] && cat early_frames && until [ -e resume ]; do sleep 0.02; done
read -r initialize
cat initialize_response
read -r initialized
cat frames
[ -e crash ] && exit 3
while read -r line; do
    printf '%s\n' "$line" >>received
    id=${line#*'"id":'}
    case $line in
    *'"tools/call"'*) printf '{"jsonrpc":"2.0","id":%s,"result":{"content":[{"type":"text","text":"done"}]}}\n' "${id%%,*}" ;;
    *'/permission_request"'*)
        id=${line#*'"request_id":'}
        [ -s verdict ] && printf '{"jsonrpc":"2.0","method":"notifications/claude/channel/permission","params":%s}\n' \
            "{\"request_id\":${id%%,*},\"behavior\":\"$(cat verdict)\"}"
        ;;
    esac
done
