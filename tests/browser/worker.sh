# As `--launcher "sh worker.sh"`, stands in for a GPU of 24 GiB that is called $GPU_NAME, for the tests of the reports.
# An image takes 300 MiB. At batch 77, or asked for anything but a trial, it prints $LAST_WORDS and dies.
# The greeting holds the build's hash, so it is taken from the real worker.
"$1" worker cpu </dev/null | sed -n 1p
echo "@sweep {\"ready\":{\"target\":\"cuda\",\"name\":\"$GPU_NAME\",\"capacity_bytes\":$((24 << 30)),\"free_bytes\":$((23976 << 20))}}"
while read -r request; do
    batch=${request#*\"batch\":}
    batch=${batch%%,*}
    case $request in
        *'"check_precision"'*) echo '@sweep "accepted"' && continue ;;
        *'"inspection"'*) batch=77 ;;
    esac
    if [ "$batch" = 77 ]; then
        printf '%s\n' "$LAST_WORDS" >&2
        exit 9
    elif [ "$batch" -gt 77 ]; then
        echo '@sweep {"finished":{"step_seconds":[],"losses":[],"failure":["oom","no room"],"reusable":true}}'
    else
        seconds=$((20 + 2 * batch))e-3
        printf '@sweep {"finished":{"allocated_bytes":%s,"reserved_bytes":%s,' $((batch * 270 << 20)) $((batch * 300 << 20))
        echo "\"step_seconds\":[1,$seconds,$seconds],\"losses\":[3,2,1],\"reusable\":true}}"
    fi
done
