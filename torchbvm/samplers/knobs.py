K=dict(funnel=1,df0=8,df1=1.0,temper=0.8,alpha=0.0,zw=0.0,one=0.05,guard=0.05,band=1.3,seeds=3,afford=30,em=6,first=16,grow=0.5,far=1.5,tailmix=0.03,tailw=1.3,wide=0.0,kappa=2,per=1)
