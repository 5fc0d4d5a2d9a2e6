key: [origin, time_hour]
columns:
  humid: {min: 0, max: 100}
  dewp: {max: temp}
  wind_gust: {fill: false}   # reported only when there is a gust
steps:
  - {method: locf, columns: [wind_dir], by: [origin]}   # an angle has no useful average
  - {method: interpolate, by: [origin], order_by: time_hour, max_gap: 7h}
  - {method: mice}   # for longer gaps, of which the hours around them tell little
