#!/bin/sh
# Speaks six words in 120 synthetic voices each, with espeak-ng: make_keywords.sh FOLDER
set -eu
folder=${1:?name the folder to fill}
for word in yes no up down stop go; do
    mkdir -p "$folder/$word"
    for accent in en-us en-gb en-gb-scotland en-029; do
        for voice in m1 m2 m3 m4 m5 f1 f2 f3 f4 f5; do
            for speed in 130 170 210; do
                espeak-ng -v "$accent+$voice" -s "$speed" -p $((speed / 2 - 35)) \
                    -w "$folder/$word/$accent-$voice-$speed.wav" "$word"
            done
        done
    done
done
