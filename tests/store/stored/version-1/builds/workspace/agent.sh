read -r file round
echo "$file" >> "$CALLS"
[ "$file" != "$HANGS_AT" ] || { echo $$ > "$CALLS.pid"; sleep 600; }
[ "$file $round" = "src/b.txt 0" ] || echo done >> "$file"
echo edited
