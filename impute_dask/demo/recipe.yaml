key: [origin, time_hour]
columns:
  humid: {min: 0, max: 100}
  dewp: {max: temp}
  wind_gust: {fill: false}   # reported only when there is a gust
steps:
  - {method: locf, columns: [wind_dir], by: [origin]}   # an angle has no useful average
  - {method: mice}
