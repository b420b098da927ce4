entry: unpooling.main
